"""Who may call what. Pure."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from draftlane.frontend.http.errors import ApiError

Headers = Mapping[bytes, bytes]

# Whoever owns a name can point it at this machine, and a browser would then take us for their origin.
_NO_ONES_NAME = re.compile(rb"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?")


@dataclass(frozen=True)
class Access:
    exposed: bool
    """The frontend listens beyond loopback."""
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)

    def check_client(self, headers: Headers) -> None:
        if self.api_key and not (_presents(headers, self.api_key) or _presents(headers, self.admin_key)):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    def check_origin(self, headers: Headers) -> None:
        """For requests that do something. A web page can send those to any address, but not with our keys."""
        origin, host = headers.get(b"origin", b"").lower(), headers.get(b"host", b"").lower()
        is_page = origin == b"null" or origin.startswith((b"http:", b"https:"))
        is_ours = origin.partition(b"://")[2] == host and _NO_ONES_NAME.fullmatch(host)
        if is_page and not (
            is_ours or _presents(headers, self.api_key) or _presents(headers, self.admin_key)
        ):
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


def _presents(headers: Headers, key: str | None) -> bool:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return bool(key) and any(hmac.compare_digest(each, (key or "").encode()) for each in offered)
