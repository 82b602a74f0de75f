"""The input of planning: what the operator asked for."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from draftlane.errors import UsageError
from draftlane.planning.flags import Flag, Flags
from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Connector, Role


@dataclass(frozen=True)
class EngineArgs:
    """Each field is the flag of `draftlane serve` with that name. None means that it was not given."""

    model: str
    engine: str = "vllm"
    engine_flags: Flags = field(default_factory=Flags)
    """The flags that Draftlane does not list. They are the backend's."""

    speculate: str | None = None
    speculative_config: str | None = None
    depth: int | None = None
    max_depth: int | None = None
    ngram_memory: int | None = None
    """In bytes."""
    mix_ngram: bool | None = None
    """False is `--no-mix-ngram`."""
    ngram_state: Path | None = None
    shares_all_memory: bool = False
    """`--share-memory all`. An engine has no use for the other values."""

    hardware: Hardware | None = None
    chat_template: Path | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    role: Role = Role.AGG
    connector: Connector | None = None
    kv_offloading_dir: Path | None = None
    skip_check: bool = False

    def __post_init__(self) -> None:
        if self.connector is not None and self.role is Role.AGG:
            raise UsageError(
                "--connector carries KV from prefill to decode; add --role prefill or --role decode"
            )

    def without_drafter(self) -> Self:
        return replace(
            self,
            speculate="off",
            speculative_config=None,
            depth=None,
            max_depth=None,
            ngram_memory=None,
            mix_ngram=None,
            ngram_state=None,
        )

    def to_flags(self) -> list[str]:
        """What follows `draftlane serve MODEL` to start the same engine in another process."""
        return list(self.flags.argv)

    @property
    def flags(self) -> Flags:
        flags = _flags(
            speculate=self.speculate,
            speculative_config=self.speculative_config,
            depth=self.depth,
            max_depth=self.max_depth,
            ngram_memory=self.ngram_memory,
            mix_ngram=self.mix_ngram,
            no_mix_ngram=self.mix_ngram is False,
            ngram_state=self.ngram_state,
            share_memory="all" if self.shares_all_memory else None,
            chat_template=self.chat_template,
            connector=self.connector.name.lower() if self.connector else None,
            hardware=self.hardware,
            kv_offloading_dir=self.kv_offloading_dir,
            reasoning_parser=self.reasoning_parser,
            role=None if self.role is Role.AGG else self.role,
            skip_check=self.skip_check,
            tool_call_parser=self.tool_call_parser,
            engine=None if self.engine == "vllm" else self.engine,
        )
        return flags + self.engine_flags


def _flags(**values: object) -> Flags:
    flags = []
    for name, value in values.items():
        name = name.replace("_", "-")
        if value is True:
            flags.append(Flag.of(name))
        elif value is not None and value is not False:
            flags.append(Flag.of(name, str(value)))
    return Flags(tuple(flags))
