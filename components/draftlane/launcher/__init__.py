"""What the scripts in launch/ run, and the supervisor of every child process that Draftlane starts."""
