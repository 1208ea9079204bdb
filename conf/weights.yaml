checkpoint: null      # weights to load; a run folder stands for its latest checkpoint
tokenizer: null       # a SentencePiece file, or a Hugging Face folder or id; null: the model's own
allow_key_mismatch: false  # load a checkpoint that lacks weights or has extra ones
device: auto          # auto, cpu or cuda
