"""Errors that an operator can act on. The command line prints them as one line, without a traceback."""


class DraftlaneError(Exception):
    """A check or a run failed (exit 1). The message names the cause and the fix."""


class UsageError(DraftlaneError):
    """The call itself is wrong (exit 2)."""


def root_cause(error: BaseException) -> BaseException:
    """The first error inside whatever task groups it came through."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
