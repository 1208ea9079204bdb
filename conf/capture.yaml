defaults:
  - attach
  - probe: [grads, activations]
  - weights
  - model: gpt
  - corpus
  - ops
  - _self_

workload: train       # train, eval or ops; a script after -- replaces it
parallel: ddp         # ddp, fsdp, hsdp, tp or fsdp_tp
train:
  max_steps: 20
  batch_size: 48      # sequences per step, over all ranks
  lr: 0.003
  seed: 0
  save_every: null    # null: save at the end only; 0: never
eval:
  windows: 16
  batch_size: 4       # windows per step, over all ranks
  dtype: float32      # float32, bfloat16, float16 or float64
  backward: false     # add a backward pass; choosing a gradient probe does too
  perplexity: false   # also score all the data with a sliding window
  stride: null        # null: half a window
