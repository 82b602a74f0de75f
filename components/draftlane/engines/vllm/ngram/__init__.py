"""Draftlane's n-gram drafter in vLLM: drafts are made in the scheduler, and laid into the model runner."""
