"""Who may call what. Pure."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from draftlane.errors import UsageError
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.teams.team import Caller, Sharing, Team

Headers = Mapping[bytes, bytes]

# Against DNS rebinding: whoever owns a name can point it here, and a browser takes us for their origin.
_LOCALHOST_OR_IP = re.compile(rb"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?")


@dataclass(frozen=True)
class Access:
    exposed: bool
    """The frontend listens beyond loopback."""
    api_key: str | None = field(default=None, repr=False)
    """Or several, one to a line. They have no name."""
    admin_key: str | None = field(default=None, repr=False)
    metrics_key: str | None = field(default=None, repr=False)
    named_keys: Mapping[str, Team] = field(default_factory=dict, repr=False)
    allowed_origins: Sequence[str] = ()
    """The web pages that may run requests without a key, though not change policy."""
    keys_file: Path | None = None
    sharing: Sharing = Sharing.USER

    def __post_init__(self) -> None:
        if self.metrics_key and _digest(self.metrics_key.encode()) in self._callers:
            raise UsageError("--metrics-key is also a key that can run requests. Give it one of its own.")

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.named_keys)

    @cached_property
    def teams(self) -> list[Team]:
        return list({team.name: team for team in self.named_keys.values()}.values())

    def check_client(self, headers: Headers) -> Caller:
        for digest in _offered(headers):
            if digest in self._callers:
                return self._callers[digest]
        if _presents(headers, self.metrics_key):
            raise ApiError(403, "The metrics key only reads /metrics. Send an API key.")
        if self.needs_key:
            raise _missing("API")
        return Caller(self._unnamed)

    def check_metrics(self, headers: Headers) -> Caller:
        """A metrics key shuts the named keys out."""
        if _presents(headers, self.metrics_key):
            return Caller()
        if self.metrics_key and not self._has_any_key(headers):
            raise _missing("metrics")
        caller = self.check_client(headers)
        if self.metrics_key and caller.team.name:
            raise ApiError(403, "/metrics takes the metrics key.")
        return caller

    def check_origin(self, headers: Headers) -> None:
        """For requests that do something."""
        origin = headers.get(b"origin", b"").decode("latin-1")
        if "*" not in self.allowed_origins and origin not in self.allowed_origins:
            self._refuse_other_pages(headers)

    def _refuse_other_pages(self, headers: Headers) -> None:
        """A web page can send a request to any address, but not with our keys."""
        origin, host = headers.get(b"origin", b"").lower(), headers.get(b"host", b"").lower()
        is_from_page = origin == b"null" or origin.startswith((b"http:", b"https:"))
        is_same_origin = origin.partition(b"://")[2] == host and _LOCALHOST_OR_IP.fullmatch(host)
        if is_from_page and not is_same_origin and not self._has_any_key(headers):
            raise ApiError(
                403, "This request comes from a web page elsewhere. That takes an API key: set one."
            )

    def check_admin(self, headers: Headers) -> None:
        self._refuse_other_pages(headers)
        if self.admin_key and not _presents(headers, self.admin_key):
            message = "Changing policy takes the admin key. Give it in DRAFTLANE_ADMIN_KEY."
            raise ApiError(403, message, code="admin_key_required")
        if self.exposed and not self.admin_key:
            raise ApiError(
                403, "This frontend listens beyond loopback. Start it with an admin key to change policy."
            )

    def _has_any_key(self, headers: Headers) -> bool:
        return any(digest in self._callers for digest in _offered(headers))

    @cached_property
    def _unnamed(self) -> Team:
        return Team(may_go_first=not self.named_keys)

    @cached_property
    def _callers(self) -> dict[bytes, Caller]:
        """Of all keys that may run requests, by digest, so that a look-up's time says nothing of a key."""
        unnamed = [
            _digest(key.encode()) for key in (*(self.api_key or "").splitlines(), self.admin_key) if key
        ]
        callers = {digest: Caller(self._unnamed, f"key {digest.hex()}") for digest in unnamed}
        for key, team in self.named_keys.items():
            callers[_digest(key.encode())] = Caller(team, f"name {team.name}")
        return callers


def _missing(kind: str) -> ApiError:
    message = f"The {kind} key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return ApiError(401, message, code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _offered(headers: Headers) -> Iterator[bytes]:
    """The digests of the keys that a request brings."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield _digest(token.strip())
    if b"x-api-key" in headers:
        yield _digest(headers[b"x-api-key"])


def _presents(headers: Headers, key: str | None) -> bool:
    if not key:
        return False
    return _digest(key.encode()) in _offered(headers)
