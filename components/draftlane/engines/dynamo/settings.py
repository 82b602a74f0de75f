"""The flags of `--engine dynamo`, which take the place of vLLM's."""

import re
from dataclasses import dataclass
from typing import Self

from draftlane.cluster.messages import NAMESPACE_PREFIX
from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.config import EngineConfig
from draftlane.planning.flags import Flags
from draftlane.planning.speculative_args import SpeculativeArgs

FLAGS = ("endpoint", "endpoint-timeout", "engine-version", "revision")

_ENDPOINT = re.compile(r"(?:dyn://)?([\w-]+)\.([\w-]+)\.([\w-]+)", re.ASCII)
_TIMEOUT_SECONDS = 30
_FORM = "dyn://NAMESPACE.COMPONENT.ENDPOINT"


@dataclass(frozen=True)
class Address:
    """Of a Dynamo endpoint."""

    namespace: str
    component: str
    name: str

    def __str__(self) -> str:
        return f"dyn://{self.namespace}.{self.component}.{self.name}"

    @property
    def path(self) -> str:
        """As in etcd's keys."""
        return f"{self.namespace}/{self.component}/{self.name}"

    def subject(self, topic: str) -> str:
        """Where its workers publish one kind of event on NATS."""
        return f"namespace.{self.namespace}.component.{self.component}.endpoint.{self.name}.{topic}"


@dataclass(frozen=True)
class DynamoSettings:
    endpoint: Address
    endpoint_timeout: float
    """Seconds to wait for the upstream worker to appear. At 0 there is no limit."""
    engine_version: str | None
    """For `status`. A model card does not have it."""
    revision: str | None
    """Of the tokenizer."""

    @classmethod
    def from_flags(cls, flags: Flags) -> Self:
        timeout = flags.number("endpoint-timeout")
        if timeout is None:
            timeout = _TIMEOUT_SECONDS
        if not timeout >= 0:
            raise UsageError(
                f"--endpoint-timeout is {timeout:g}; give a number of seconds, or 0 for no limit"
            )
        return cls(
            endpoint=_address(flags.text("endpoint")),
            endpoint_timeout=timeout,
            engine_version=flags.text("engine-version"),
            revision=flags.text("revision"),
        )


@dataclass(frozen=True, kw_only=True)
class DynamoConfig(EngineConfig):
    """It keeps what was asked for, because the model card settles the rest only when the engine starts."""

    settings: DynamoSettings
    args: EngineArgs
    expected: SpeculativeArgs
    """What `--speculate` says that the upstream worker does."""


def _address(text: str | None) -> Address:
    if text is None:
        raise UsageError(f"--engine dynamo needs the upstream worker's endpoint; add --endpoint {_FORM}")
    match = _ENDPOINT.fullmatch(text)
    if match is None:
        raise UsageError(
            f"--endpoint is {text[:200]!r}; write it as {_FORM}, as the upstream worker was given it"
        )
    if text.removeprefix("dyn://").startswith(NAMESPACE_PREFIX):
        raise UsageError(
            f"--endpoint is {text}, and namespaces that begin with {NAMESPACE_PREFIX} are our lanes'; "
            "start the upstream worker in another"
        )
    return Address(*match.groups())
