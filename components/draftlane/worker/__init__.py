"""Runs one engine and serves it to the cluster."""
