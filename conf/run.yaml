defaults:
  - attach
  - probe: [grads, activations]
  - _self_
