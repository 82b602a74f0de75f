"""Restates vLLM's errors as `ApiError`, so that they have the same shape as all others."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.retry import TOO_LONG

_PROMPT_PARAMETERS = ("input_text", "input_tokens")
"""What vLLM blames for a prompt that does not fit the context."""
_UNION_BRANCH = re.compile(r"[A-Z]\w+$|[a-z-]{1,20}\[|(str|int)$")
_DISCRIMINATORS = ("role", "type", "author")
"""The last is where a Harmony message has its role."""


def from_response(response: Any) -> ApiError:
    """For vLLM's `ErrorResponse`."""
    error = response.error
    if error.param in _PROMPT_PARAMETERS:
        return ApiError(400, error.message, code=TOO_LONG)
    return ApiError(error.code, error.message, error.param)


@contextmanager
def restated() -> Iterator[None]:
    """An error becomes an `ApiError` if vLLM holds the request to be at fault."""
    try:
        yield
    except ApiError:
        raise
    except ValidationError as error:
        raise invalid_body(error) from None
    except Exception as error:
        response = create_error_response(error)
        if response.error.code == 500:
            raise
        raise from_response(response) from None


def invalid_body(error: Exception) -> ApiError:
    if not isinstance(error, ValidationError):
        if isinstance(error, LookupError | TypeError | AttributeError):
            return ApiError(400, f"The body does not have the shape that this route takes ({error!r}).")
        return ApiError(400, str(error), getattr(error, "parameter", None))
    problem = _likeliest(error.errors(include_input=False, include_url=False))
    field = ".".join(str(part) for part in problem["loc"] if not _UNION_BRANCH.match(str(part)))
    if not field:
        return ApiError(400, problem["msg"].removeprefix("Value error, "))
    return ApiError(400, f"`{field}`: {problem['msg']}.", field)


def _likeliest(problems: list[Any]) -> Any:
    """A union fails in every branch. The one meant has the right `role` or `type`, and goes deepest."""
    wrong_branches = {
        each["loc"][:-1] for each in problems if each["loc"][-1:] and each["loc"][-1] in _DISCRIMINATORS
    }
    meant = [
        each
        for each in problems
        if not any(each["loc"][:length] in wrong_branches for length in range(len(each["loc"])))
    ]
    return max(meant or problems, key=lambda each: len(each["loc"]))
