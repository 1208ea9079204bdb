# A transformers causal language model: model.path is a folder or a hub id.
path: null
