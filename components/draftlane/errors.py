"""Errors that an operator can act on. The command line prints them as one line, without a traceback."""


class DraftlaneError(Exception):
    """A check or a run failed (exit 1). The message names the cause and the fix."""


class UsageError(DraftlaneError):
    """The call itself is wrong (exit 2)."""


def unreachable(url: str, cause: object) -> DraftlaneError:
    is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(cause)
    fix = "Name its certificate or authority in SSL_CERT_FILE" if is_untrusted else "Start one, or give --url"
    return DraftlaneError(f"No Draftlane frontend answers at {url} ({cause}). {fix}.")


def root_cause(error: BaseException) -> BaseException:
    """The first error inside whatever task groups it came through."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
