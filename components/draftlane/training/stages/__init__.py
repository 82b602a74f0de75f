"""What runs in a process of its own, so that each stage finds the GPU's memory free."""
