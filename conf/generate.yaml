defaults:
  - weights
  - model: gpt
  - _self_

prompt: null
prompt_file: null     # a prompt per line, as text or JSONL
prompt_field: prompt  # in JSONL
max_new_tokens: 40
temperature: 0.8      # 0: greedy
top_k: 50             # 0: no limit
top_p: 0.95
seed: 0
top_pieces: 5         # how many likely next pieces to list
context: null         # null: the model's own limit
output: null          # a folder for samples.json and samples.txt; null: a new one under samples/
