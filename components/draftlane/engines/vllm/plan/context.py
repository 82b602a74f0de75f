"""Everything that is known before an engine starts. The checks are functions of this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.engines.vllm.plan.capabilities import RELEASES, Capabilities
from draftlane.planning.checkpoints import drafters
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.flags import Flags
from draftlane.planning.hardware import Devices, Hardware
from draftlane.speculation.methods import Method, Speculation


@dataclass(frozen=True)
class Software:
    """What is installed. The sets are empty where vLLM is not, and then rule nothing out."""

    architectures: frozenset[str] = frozenset()
    without_aux_layers: frozenset[str] = frozenset()
    """Those of the target's architectures that cannot hand a drafter their hidden states."""
    has_cpu_triton: bool = False
    missing: frozenset[str] = frozenset()
    """Those of the KV connectors' packages that are not installed beside vLLM."""
    vllm: Capabilities = RELEASES[-1]
    """The release that the launch is planned for, which need not be the installed one."""
    unknown_version: str | None = None
    """The installed version, where it is not exactly one of the releases that Draftlane knows."""


@dataclass(frozen=True)
class CheckContext:
    target: Checkpoint
    """As on disk."""
    devices: Devices
    flags: Flags = field(default_factory=Flags)
    env: Mapping[str, str] = field(default_factory=dict)
    software: Software = field(default_factory=Software)
    speculation: Speculation | None = None
    drafter: Checkpoint | None = None
    """None for lookup drafters, those that ship inside the target, and methods that are not checked."""
    ngram_obstacle: str | None = None
    """The setting that keeps Draftlane's n-gram drafter out, so that vLLM's or a model drafts alone."""
    fits_context: bool = False
    """Draftlane added `--max-model-len auto`, because the whole context may not fit the GPU."""
    unread_drafters: tuple[str, ...] = ()
    """Why `auto` could not read each of the drafters that it passed over for that reason."""
    auto_candidates: tuple[str, ...] = ()
    """As in `EngineConfig`."""

    def with_default_flags(self, *words: str) -> Self:
        return replace(self, flags=self.flags.over(read_flags(words)))

    @property
    def served(self) -> Checkpoint:
        """The target, after `--hf-overrides`."""
        return self.target.overridden(self.flags.mapping("hf-overrides"))

    @property
    def models(self) -> list[Checkpoint]:
        return [self.served, self.drafter] if self.drafter else [self.served]

    @property
    def method(self) -> Method | None:
        return self.speculation.method if self.speculation else None

    @property
    def options(self) -> Mapping[str, object]:
        return self.speculation.options if self.speculation else {}

    @property
    def draft_source(self) -> Checkpoint | None:
        """The checkpoint that the drafter's weights come from, which may be the target's."""
        if self.method is None or not (self.method.has_weights and self.method.is_checked):
            return None
        return self.drafter or self.target

    @property
    def head(self) -> Checkpoint | None:
        """The drafter, if it is a separate one that builds on the target's hidden states."""
        if self.drafter is None or self.method is Method.DRAFT:
            return None
        if self.method is Method.MTP or drafters.trained_method(self.drafter) in (self.method, None):
            return self.drafter
        return None

    @property
    def aux_head(self) -> Checkpoint | None:
        """The head, if its method reads the hidden states of several of the target's layers."""
        return self.head if self.method and self.method.reads_aux_layers else None

    @property
    def drafts_blocks(self) -> bool:
        return self.method is not None and self.method.drafts_blocks

    @property
    def vllm(self) -> Capabilities:
        return self.software.vllm

    @property
    def hardware(self) -> Hardware:
        return self.devices.hardware

    @property
    def tensor_parallel(self) -> int:
        return self.flags.count("tensor-parallel-size") or 1

    @property
    def pipeline_parallel(self) -> int:
        return self.flags.count("pipeline-parallel-size") or 1

    @property
    def data_parallel(self) -> int:
        return self.flags.count("data-parallel-size") or 1

    @property
    def requested_max_model_len(self) -> int | None:
        """None also where vLLM is told to fit the context to memory."""
        is_auto = (self.flags.text("max-model-len") or "").lower() in ("auto", "-1")
        return None if is_auto else self.flags.count("max-model-len")

    @property
    def max_model_len(self) -> int | None:
        return self.requested_max_model_len or self.served.context

    @property
    def v1_only_feature(self) -> str | None:
        if not self.vllm.has_runner_v1:
            return None
        if self.method is Method.SUFFIX:
            return "suffix decoding"
        if self.options.get("parallel_drafting") and not self.drafts_blocks:
            return "parallel_drafting"
        return "use_heterogeneous_vocab" if self.options.get("use_heterogeneous_vocab") else None

    @property
    def uses_runner_v2(self) -> bool:
        """Which of its two model runners vLLM will choose."""
        if not self.vllm.has_runner_v1:
            return True
        if forced := self.env.get("VLLM_USE_V2_MODEL_RUNNER"):
            return forced != "0"
        return self.software.has_cpu_triton and self.v1_only_feature is None

    @property
    def drafter_overrides(self) -> dict[str, Any]:
        """vLLM sizes an EAGLE-3 head for three aux layers unless one key, which few set, says otherwise."""
        head = self.aux_head
        if self.method is not Method.EAGLE3 or head is None or not drafters.uses_aux_layers(head):
            return {}
        aux = drafters.aux_layers(head)
        if aux is None or len(aux.layers) == 3:
            return {}
        return {
            "num_aux_hidden_states": len(aux.layers),
            # Runner V2 reads the list only from here, and not from `eagle_config`.
            "eagle_aux_hidden_state_layer_ids": [layer + aux.offset for layer in aux.layers],
        }

    @property
    def drafter_positions(self) -> int | None:
        """How many positions the drafter covers, where that is fewer than the served context."""
        if self.draft_source is None or self.max_model_len is None:
            return None
        # vLLM lengthens an EAGLE head's rotary table. Only the older runner then still keeps to its limit.
        limits = [self.options.get("max_model_len")]
        if not (self.method is Method.EAGLE3 and self.uses_runner_v2):
            limits.append(self.draft_source.context)
        limit = min((limit for limit in limits if isinstance(limit, int)), default=self.max_model_len)
        return limit if limit < self.max_model_len else None

    @property
    def drafter_context(self) -> int | None:
        """The longest sequence that leaves room for a draft within `drafter_positions`."""
        if self.speculation is None or self.drafter_positions is None:
            return None
        return max(1, self.drafter_positions - self.speculation.max_depth - 1)
