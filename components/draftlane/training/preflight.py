"""Turns what was asked for into what the stages are told. Whatever can be seen to fail, fails here."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from draftlane.engines.vllm.backend import VllmBackend
from draftlane.engines.vllm.plan.checks import check
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.finding import raise_errors
from draftlane.planning.hardware import GIB
from draftlane.planning.kv_format import Role
from draftlane.speculation.methods import Method, Speculation
from draftlane.training import plan
from draftlane.training.folder import Folder
from draftlane.training.record import Job
from draftlane.training.stage_args import StageArgs
from draftlane.tuning.prompts import Prompt, PromptFile, read_prompts
from draftlane.tuning.sweep.launched import refuse_unshared_flags

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainArgs:
    engine: EngineArgs
    """Of the target."""
    prompts: PromptFile
    output: Path
    method: Method = Method.EAGLE3
    held_out: Path | None = None
    """It is read as `prompts` is. None: some of those are held out."""
    minutes: float | None = None
    """None: the hardware's default, like `max_tokens`."""
    max_tokens: int | None = None
    temperature: float = 0.0


def prepare(args: TrainArgs) -> tuple[StageArgs, list[Prompt]]:
    """With the held-out prompts."""
    _refuse_unusable_engine(args.engine)
    preflight, context = VllmBackend().inspect(args.engine.without_drafter())
    if not args.engine.skip_check:
        _refuse_what_would_not_serve(context, args.method, str(args.output))

    scale = plan.scale_for(context.hardware)
    training, held_out = _read_prompts(args, scale.held_out)
    model, template = preflight.config.model, args.engine.chat_template
    job = Job(
        model=str(Path(model).resolve()) if Path(model).is_dir() else model,
        revision=context.flags.text("revision"),
        method=args.method,
        prompts=plan.digest(training),
        held_out=plan.digest(held_out),
        chat_template=template.read_text("utf-8") if template else None,
        max_tokens=args.max_tokens or scale.max_tokens,
        temperature=args.temperature,
    )
    shape = plan.shape_for(context.served, args.method, scale)
    state_bytes = plan.max_state_bytes(training, job.max_tokens, shape)
    return StageArgs(
        job, Folder(args.output), preflight.config, shape, scale, training, state_bytes
    ), held_out


def within_the_disk(args: StageArgs) -> StageArgs:
    room, needed = args.folder.room(), args.shape.checkpoint_bytes
    if room < 2 * needed:
        raise DraftlaneError(
            f"{args.folder.path} has {room / GIB:.1f} GiB free, and this takes at least "
            f"{2 * needed / GIB:.1f}. Give -o a folder on a larger disk."
        )
    allowed = int(0.8 * (room - needed))
    if allowed < args.state_bytes:
        log.warning("The disk may not hold every answer, so collecting stops at %.1f GiB", allowed / GIB)
    return replace(args, state_bytes=min(args.state_bytes, allowed))


def _refuse_unusable_engine(engine: EngineArgs) -> None:
    if find_spec("speculators") is None:
        raise DraftlaneError(
            "Training needs `speculators`. Run `bash dev/setup.sh --train`, or install the `train` extra."
        )
    if engine.role is not Role.AGG:
        raise UsageError("Training runs one whole engine; drop --role.")
    if engine.engine != "vllm":
        raise UsageError("Training needs the hidden states of a real model; drop --engine.")
    for name in ("kv-transfer-config", "scheduler-cls", "worker-extension-cls"):
        if name in engine.engine_flags:
            raise UsageError(f"Collecting hidden states takes its own --{name}; drop yours until you serve.")
    refuse_unshared_flags(engine)


def _refuse_what_would_not_serve(context: CheckContext, method: Method, name: str) -> None:
    """The drafter has no files yet, so only the rules about target, method and hardware can object."""
    speculation = Speculation(method, name, plan.PINNED_DEPTH, plan.PINNED_DEPTH, {})
    raise_errors(check(replace(context, speculation=speculation, drafter=Checkpoint(name))))


def _read_prompts(args: TrainArgs, max_held_out: int) -> tuple[list[Prompt], list[Prompt]]:
    """Those to train on and those to measure on.

    Kept answers are numbered by prompt. So a run that Draftlane 0.1 began goes on with the prompts as that
    release read them.
    """

    def split(file: PromptFile) -> tuple[list[Prompt], list[Prompt]]:
        prompts = read_prompts(file)
        held_out = read_prompts(replace(file, path=args.held_out)) if args.held_out else None
        return plan.split(prompts, held_out, max_held_out)

    earlier = Folder(args.output).stored_record()
    if earlier is not None:
        with suppress(UsageError):
            training, held_out = split(replace(args.prompts, legacy=True))
            if (plan.digest(training), plan.digest(held_out)) == (earlier.job.prompts, earlier.job.held_out):
                return training, held_out
    return split(args.prompts)
