"""The `setup` probe: how a job is put together, from its loader to its scheduler."""
