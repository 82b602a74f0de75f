"""Who may call what. Pure."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from draftlane.frontend.http.errors import ApiError

Headers = Mapping[bytes, bytes]

# Against DNS rebinding: whoever owns a name can point it here, and a browser takes us for their origin.
_LOCALHOST_OR_IP = re.compile(rb"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?")


@dataclass(frozen=True)
class Access:
    exposed: bool
    """The frontend listens beyond loopback."""
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)

    def check_client(self, headers: Headers) -> None:
        if self.api_key and not self._has_any_key(headers):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    def check_origin(self, headers: Headers) -> None:
        """For requests that do something. A web page can send those to any address, but not with our keys."""
        origin, host = headers.get(b"origin", b"").lower(), headers.get(b"host", b"").lower()
        is_from_page = origin == b"null" or origin.startswith((b"http:", b"https:"))
        is_same_origin = origin.partition(b"://")[2] == host and _LOCALHOST_OR_IP.fullmatch(host)
        if is_from_page and not is_same_origin and not self._has_any_key(headers):
            raise ApiError(
                403, "This request comes from a web page elsewhere. That takes an API key: set one."
            )

    def check_admin(self, headers: Headers) -> None:
        if self.admin_key and not _presents(headers, self.admin_key):
            raise ApiError(403, "Changing policy takes the admin key. Give it in DRAFTLANE_ADMIN_KEY.")
        if self.exposed and not self.admin_key:
            raise ApiError(
                403, "This frontend listens beyond loopback. Start it with an admin key to change policy."
            )

    def _has_any_key(self, headers: Headers) -> bool:
        return _presents(headers, self.api_key) or _presents(headers, self.admin_key)


def _presents(headers: Headers, key: str | None) -> bool:
    if not key:
        return False
    offered = [headers.get(b"x-api-key", b"")]
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        offered.append(token.strip())
    return any(hmac.compare_digest(each, key.encode()) for each in offered)
