"""Measures what speculation does to a model's answers and speed."""
