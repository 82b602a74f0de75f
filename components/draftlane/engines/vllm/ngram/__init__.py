"""Draftlane's n-gram drafter in vLLM: in the worker where steps overlap, and else in the scheduler."""
