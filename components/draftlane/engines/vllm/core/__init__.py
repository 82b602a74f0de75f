"""What runs inside vLLM's engine core and its ranks."""
