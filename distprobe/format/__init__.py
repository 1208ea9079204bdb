"""The on-disk format and the vocabulary that writers and readers share."""
