"""What runs the model, behind the seam in `base.py`."""
