"""Turns what was asked for into what the stages are told. Whatever can be seen to fail, fails here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from draftlane.engines.vllm.backend import VllmBackend
from draftlane.engines.vllm.plan.checks import check
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.checkpoints.read import read_checkpoint
from draftlane.planning.finding import raise_errors
from draftlane.planning.hardware import GIB
from draftlane.planning.kv_format import Role
from draftlane.speculation.methods import Method, Speculation
from draftlane.training import plan
from draftlane.training.folder import Folder
from draftlane.training.record import Job
from draftlane.training.run import StageArgs
from draftlane.tuning.prompts import Prompt, PromptFile, read_prompts
from draftlane.tuning.sweep.launched import refuse_unshared_flags

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainArgs:
    engine: EngineArgs
    """Of the target."""
    prompts: Sequence[PromptFile]
    output: Path
    method: Method | None = None
    """None: that of `init`, or else EAGLE-3."""
    init: str | None = None
    """The drafter to fine-tune."""
    held_out: Sequence[PromptFile] = ()
    """None given: some of `prompts` are held out."""
    minutes: float | None = None
    """None: the hardware's default, like `max_tokens`."""
    max_tokens: int | None = None
    temperature: float = 0.0


def prepare(args: TrainArgs) -> tuple[StageArgs, list[Prompt]]:
    """With the held-out prompts."""
    _refuse_unusable_engine(args.engine)
    preflight, context = VllmBackend().inspect(args.engine.without_drafter())
    init = _read_init(args.init, args.output) if args.init else None
    method = plan.method_to_fine_tune(init, args.method) if init else args.method or Method.EAGLE3
    if not args.engine.skip_check:
        _refuse_what_would_not_serve(context, method, init or Checkpoint(str(args.output)))

    scale = plan.scale_for(context.hardware)
    training, held_out = _read_prompts(args, scale.held_out)
    template = args.engine.chat_template
    job = Job(
        model=_absolute(preflight.config.model),
        revision=context.flags.text("revision"),
        method=method,
        init=_absolute(init.name) if init else None,
        prompts=plan.digest(training),
        held_out=plan.digest(held_out),
        chat_template=template.read_text("utf-8") if template else None,
        max_tokens=args.max_tokens or scale.max_tokens,
        temperature=args.temperature,
    )
    shape = plan.shape_for(context.served, method, scale)
    if init:
        shape = plan.shape_of(init, shape)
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


def _read_init(name: str, output: Path) -> Checkpoint:
    """It may be named as in --speculate, after its method."""
    method, _, rest = name.partition(":")
    init = read_checkpoint(rest if method in plan.METHODS else name)
    if Path(init.name).resolve() == output.resolve():
        raise UsageError("The new drafter is measured against --init, so give -o another folder.")
    return init


def _absolute(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _refuse_what_would_not_serve(context: CheckContext, method: Method, drafter: Checkpoint) -> None:
    """A new drafter has no files yet, so only the rules about target, method and hardware can object."""
    speculation = Speculation(method, drafter.name, plan.PINNED_DEPTH, plan.PINNED_DEPTH, {})
    raise_errors(check(replace(context, speculation=speculation, drafter=drafter)))


def _read_prompts(args: TrainArgs, max_held_out: int) -> tuple[list[Prompt], list[Prompt]]:
    """Those to train on and those to measure on."""
    held_out = read_prompts(*args.held_out) if args.held_out else None
    return plan.split(read_prompts(*args.prompts), held_out, max_held_out)
