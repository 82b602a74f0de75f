"""Who a request comes from. Pure."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from pydantic_core import to_json

from draftlane.cluster.messages import Lane
from draftlane.router.filter import is_called


@dataclass(frozen=True)
class Team:
    """A name in the keys file, with its settings. All requests without a named key are one team."""

    name: str = ""
    priority: int = 0
    share: float = 1.0
    max_requests: int | None = None
    tokens_per_minute: int | None = None
    models: Sequence[str] | None = None
    lanes: Sequence[str] | None = None
    record: bool = True
    may_go_first: bool = False
    """It is the only team, so its requests may take any priority."""

    def priority_of(self, asked: int | None) -> int:
        if asked is None:
            return self.priority
        return asked if self.may_go_first else max(asked, self.priority)

    def may_ask_for(self, model: str, lane: Lane) -> bool:
        """A model's aliases come with it. An adapter has to be listed."""
        if self.models is None or model in self.models:
            return True
        return not lane.adapter(model) and any(name in self.models for name in (lane.model, *lane.aliases))

    def may_use(self, lane: Lane) -> bool:
        return self.lanes is None or any(is_called(lane, name) for name in self.lanes)


@dataclass(frozen=True)
class Caller:
    team: Team = Team()
    key: str | None = None
    """Stands for the key, and never holds it. The keys of one name count as one."""


class Sharing(StrEnum):
    """`--share-memory`: who is drafted for from whose answers."""

    USER = "user"
    KEY = "key"
    ALL = "all"


@dataclass(frozen=True)
class Tenant:
    """All that tells one client from another. Only digests of it leave the frontend."""

    caller: Caller
    salt: str | None
    user: str | None

    @property
    def digest(self) -> str | None:
        return _digest(self.caller.key, self.salt, self.user)

    @property
    def cache_salt(self) -> str | None:
        """What keys the prefix cache. No client can spell that of another name."""
        return _digest(self.caller.team.name or None, self.salt)

    def memory(self, sharing: Sharing, is_exposed: bool) -> str | None:
        """What keys the n-gram memory. A client that nothing tells from strangers gets none."""
        key = None if sharing is Sharing.ALL else self.caller.key
        user = self.user if sharing is Sharing.USER else None
        shared = "shared" if sharing is Sharing.ALL or not is_exposed else None
        return _digest(key, self.salt, user) or shared


def _digest(*parts: str | None) -> str | None:
    return hashlib.sha256(to_json(parts)).hexdigest() if any(parts) else None
