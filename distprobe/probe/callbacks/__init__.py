"""The public callbacks, which call `attach` from inside a trainer."""
