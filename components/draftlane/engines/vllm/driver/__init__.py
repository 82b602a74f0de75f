"""What runs in the worker's process, and drives vLLM's `AsyncLLM`."""
