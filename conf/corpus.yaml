data:
  path: null          # text, JSON, Parquet, a folder of them or a token folder; null: built-in prose
  val_path: null
  val_fraction: 0.05  # of the records, held out when the corpus has no splits
  text_field: text    # the field of JSON, or the column of Parquet
  text_record: line   # in text, EOS follows each line or each file
  max_tokens: null    # per split
  vocab_size: 1024    # of a tokenizer that is trained here
  window: null        # tokens per sequence; null: the model's context, at most 256
