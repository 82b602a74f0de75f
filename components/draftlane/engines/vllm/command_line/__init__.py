"""Reads a command line that was written for `vllm serve`, and writes one."""
