"""The request fields that are Draftlane's own."""

from typing import Any, Literal

from pydantic import field_validator

from draftlane.frontend.http.schema import Many, Strict


class SpeculationField(Strict):
    enabled: bool | None = None
    report: bool | None = None
    lane: str | None = None


class TextPart(Strict):
    type: Literal["text"]
    text: str


class PredictionField(Strict):
    type: Literal["content"]
    content: Many[TextPart]

    @field_validator("content", mode="before")
    @classmethod
    def _text_is_one_part(cls, content: Any) -> Any:
        """As a union, a wrong part would be reported as not being a string."""
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list):
            raise ValueError("it should be text, or a list of text parts")
        return content
