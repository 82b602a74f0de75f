"""The answers to `probe.py`'s questions. They need only the standard library."""
