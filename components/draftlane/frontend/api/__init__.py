"""The inference APIs that clients call."""
