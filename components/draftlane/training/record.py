"""`training.json`: what a folder's drafter is trained from, and how far that has come."""

from typing import Literal

from pydantic import BaseModel

from draftlane.speculation.methods import Method


class Job(BaseModel):
    """A run goes on from an earlier one only if all of this is the same. Each field is named as its flag."""

    model: str
    revision: str | None
    method: Method
    init: str | None = None
    """The drafter that it began as."""
    prompts: str
    """A digest, like `held_out`."""
    held_out: str
    chat_template: str | None = None
    """Its text, unless it is the model's own."""
    max_tokens: int
    temperature: float


class Collected(BaseModel):
    answers: int
    tokens: int
    """Of the answers alone."""


class Trained(BaseModel):
    steps: int = 0
    epochs: float = 0.0
    progress: float = 0.0
    """From 0 to 1."""
    loss: float = 0.0
    """Smoothed over the last steps."""


class Record(BaseModel):
    version: Literal[1] = 1
    job: Job
    seconds: dict[str, float] = {}
    """Spent so far, by stage."""
    collected: Collected | None = None
    trained: Trained | None = None
    measured: bool = False
