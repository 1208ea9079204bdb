defaults:
  - corpus
  - _self_

tokenizer: null       # a SentencePiece file, or a Hugging Face folder or id; null: train one
output: tokens        # a new folder; not used when data.path is a token folder to audit
train:                # the job to audit the data for
  max_steps: 20
  batch_size: 48
  seed: 0
benchmark: false      # time four ways to build a batch
