"""The subcommands of `torchloom`. Each has `add_arguments(parser)` and `run(options)`."""
