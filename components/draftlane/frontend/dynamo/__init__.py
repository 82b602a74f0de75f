"""Dynamo carries each prompt to a worker, and moves its stream if that worker is lost."""
