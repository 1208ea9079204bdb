"""The jobs' data: corpora, tokenizers, token files, batches and their audits."""
