"""The HTTP frontend: keys and limits, then the choice of a lane."""
