"""Draftlane: LLM serving that makes speculative decoding pay without hand tuning."""
