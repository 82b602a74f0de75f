"""Fixes for faults in vLLM."""
