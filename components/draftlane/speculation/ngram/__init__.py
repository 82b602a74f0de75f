"""The n-gram drafter. Start at `drafter.py`, which loads numba. Importing this package does not."""
