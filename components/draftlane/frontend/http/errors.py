"""Every refusal that a client sees is an `ApiError`, in the shape of the API that it called."""

import json
import re
from typing import Any, Self

from pydantic import ValidationError

from draftlane.cluster.messages import CONTEXT_EXCEEDED

_LONGEST = 2000
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_PIPELINE_NOISE = re.compile(
    r"^Validation: |^Failed to deserialize the JSON body into the target type: | at line \d+ column \d+$"
)


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        if len(message) > _LONGEST:  # It quotes the request.
            message = f"{message[: _LONGEST // 2]} ... {message[-_LONGEST // 2 :]}"
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    @classmethod
    def unsupported(cls, field: str, advice: str = "Leave it out.") -> Self:
        return cls(400, f"`{field}` is not supported. {advice}", field, "unsupported_parameter")

    @classmethod
    def over_limit(cls, status: int, problem: str, limit: str, param: str | None = None) -> Self:
        """`limit` is a field of `Limits`."""
        return cls(
            status, f"{problem}. The frontend's --{limit.replace('_', '-')} sets this limit.", param, limit
        )

    @classmethod
    def from_validation(cls, error: ValidationError) -> Self:
        problem = error.errors(include_input=False)[0]
        # Pydantic also puts the names of a union's branches in the path.
        field = ".".join(str(part) for part in problem["loc"] if not re.search(r"\[|^(str|int)$", str(part)))
        if problem["type"] == "extra_forbidden":
            return cls.unsupported(field, "Check its spelling, or leave it out.")
        if not field:
            return cls(400, f"The body must be a JSON object. {problem['msg']}.")
        return cls(400, f"`{field}`: {problem['msg']}.", field)

    @classmethod
    def from_pipeline(cls, status: int, body: bytes) -> Self:
        try:
            error = json.loads(body)
            message = _PIPELINE_NOISE.sub("", error.get("error", error)["message"])
        except (ValueError, KeyError, TypeError):
            message = f"The pipeline answered {status}."
        if message.startswith(CONTEXT_EXCEEDED):
            return cls(400, message, code="context_length_exceeded")
        if message == "Invalid request":  # All that it says of a token id beyond the vocabulary.
            message = (
                "The prompt is not valid for this model. Check its token ids, or the order of its messages."
            )
        if status == 404:  # The edge knew the model, so its last worker has only just left.
            return cls(503, "No worker of this model is ready. Try again shortly.")
        return cls(400 if status == 501 else status, message)

    def body(self, anthropic: bool = False) -> dict[str, Any]:
        server_fault = "api_error" if anthropic else "server_error"
        kind = _TYPES.get(self.status, server_fault if self.status >= 500 else "invalid_request_error")
        if anthropic:
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}
