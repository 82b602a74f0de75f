"""Checks the body of a request, and restates it for vLLM. Nothing here imports vLLM."""
