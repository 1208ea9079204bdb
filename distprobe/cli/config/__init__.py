"""The Hydra entrypoints' configuration: from conf/, files and overrides to frozen dataclasses."""
