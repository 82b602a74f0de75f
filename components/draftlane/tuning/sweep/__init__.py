"""Measures drafters and depths against plain decoding, and says which to serve."""
