"""A simulated engine, for tests of faults and scale and for trying a topology without GPUs."""
