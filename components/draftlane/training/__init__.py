"""Trains a drafter for a target, by driving vLLM and `speculators`."""
