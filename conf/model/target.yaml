# Any module from token ids to logits: model._target_ builds it from the other model.* keys.
_target_: null
