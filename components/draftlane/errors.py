"""Errors that an operator can act on. The command line prints them as one line, without a traceback."""


class DraftlaneError(Exception):
    """A check or a run failed (exit 1). The message names the cause and the fix."""


class UsageError(DraftlaneError):
    """The call itself is wrong (exit 2)."""
