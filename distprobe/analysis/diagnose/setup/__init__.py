"""Rules about how a job is put together. Most read the facts that the setup probe records."""
