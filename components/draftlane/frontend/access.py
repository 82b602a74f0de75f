"""Who may call what. Pure."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field

from draftlane.frontend.errors import ApiError

Headers = Mapping[bytes, bytes]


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
