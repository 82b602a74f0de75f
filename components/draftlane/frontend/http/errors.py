"""Every refusal that a client sees is an `ApiError`, in the shape of the API that it called."""

import re
from typing import Any, Self

from pydantic import ValidationError

_MAX_MESSAGE_LENGTH = 2000
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_UNION_BRANCH = re.compile(r"[a-z-]{1,20}\[|(str|int)$|\[key\]")


def _shorten(text: str) -> str:
    """For text that can quote the request."""
    if len(text) <= _MAX_MESSAGE_LENGTH:
        return text
    half = _MAX_MESSAGE_LENGTH // 2
    return f"{text[:half]} ... {text[-half:]}"


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status, self.code = status, code
        self.retry_after = 1
        """In seconds, for a 429 or a 503."""
        self.message = _shorten(message)
        self.param = _shorten(param) if param else param
        super().__init__(self.message)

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
        field = ".".join(str(part) for part in problem["loc"] if not _UNION_BRANCH.match(str(part)))
        if problem["type"] == "extra_forbidden":
            return cls.unsupported(field, "Check its spelling, or leave it out.")
        if not field:
            return cls(400, f"The body must be a JSON object. {problem['msg']}.")
        return cls(400, f"`{field}`: {problem['msg']}.", field)

    def body(self, anthropic: bool = False) -> dict[str, Any]:
        server_fault = "api_error" if anthropic else "server_error"
        kind = _TYPES.get(self.status, server_fault if self.status >= 500 else "invalid_request_error")
        if anthropic:
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}
