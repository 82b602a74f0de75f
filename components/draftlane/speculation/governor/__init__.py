"""Chooses how many tokens to draft, from acceptance and step times that it is told of."""
