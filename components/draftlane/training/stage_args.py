"""What a stage's process is told."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftlane.planning.config import EngineConfig
from draftlane.training.folder import Folder
from draftlane.training.plan import DrafterShape, Scale
from draftlane.training.record import Job
from draftlane.tuning.prompts import Prompt


@dataclass(frozen=True)
class StageArgs:
    job: Job
    folder: Folder
    engine: EngineConfig
    """Of the target alone."""
    shape: DrafterShape
    scale: Scale
    prompts: Sequence[Prompt]
    state_bytes: int
    """The most that hidden states may take on disk."""
