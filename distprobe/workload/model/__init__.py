"""The jobs' model: building, loading, sharding, saving and sampling from it."""
