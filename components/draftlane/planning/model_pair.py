"""A target and its drafter. The engine-neutral checks are functions of this."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from draftlane.planning.checkpoints import drafters
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.speculation.methods import Method, Speculation


@dataclass(frozen=True)
class ModelPair:
    target: Checkpoint
    """As on disk."""
    _: KW_ONLY
    speculation: Speculation | None = None
    drafter: Checkpoint | None = None
    """None for lookup drafters, those that ship inside the target, and methods that are not checked."""

    @property
    def served(self) -> Checkpoint:
        """The target, after whatever overrides the engine lets an operator make."""
        return self.target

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
