"""Runs the serving code of vLLM, with the workers of a lane in place of its engine.

Import this only after `environment.prepare`.
"""
