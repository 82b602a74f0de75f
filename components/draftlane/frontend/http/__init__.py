"""The HTTP server: its socket, timeouts, limits and keys."""
