"""Draftlane: LLM serving that makes speculative decoding pay without hand tuning."""

__version__ = "0.3.0"
