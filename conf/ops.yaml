ops:                  # workload=ops
  dtypes: [float32, bfloat16, float16]
  size: 128           # the width of the inputs, a multiple of 32
  steps: 2            # each with new inputs
  seed: 0
