"""The `draftlane` command: one module for each subcommand."""
