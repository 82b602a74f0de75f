"""Chooses a lane for each request."""
