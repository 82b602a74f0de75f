"""From what the operator typed to a complete setup: flags, depths and defaults."""
