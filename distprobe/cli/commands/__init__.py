"""The subcommands of `distprobe`, each with `add_arguments(parser)` and `run(args) -> int`."""
