"""Runs the trainer of `speculators` on the collected answers, by the clock."""

import json
import math
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from huggingface_hub import snapshot_download
from speculators.train import cli
from speculators.train.config import TrainConfig
from speculators.train.trainer import Trainer

from draftlane.errors import DraftlaneError
from draftlane.planning.hardware import Hardware
from draftlane.speculation.methods import Method
from draftlane.training import plan
from draftlane.training.record import Trained
from draftlane.training.run import StageArgs
from draftlane.training.stages import cpu, fine_tuning, samples, weight_init
from draftlane.tuning.progress import Progress

MIN_STEPS = 8
"""However little time is left."""
CHECKPOINT_SECONDS = 120
_STATE = "progress.json"


def run(args: StageArgs, deadline: float, progress: Progress) -> Trained:
    work, checkpoints = args.folder.work, args.folder.work / "checkpoints"
    kept = [samples.read(path) for path in args.folder.state_files()]
    counts = Counter(token for sample in kept for token in sample.answer.tolist())
    _write_dataset(kept, counts, work)
    target = _target_folder(args)
    longest = max(len(sample.tokens) for sample in kept)
    settings = plan.trainer_settings(args.job.method, args.shape, args.scale, longest) | {
        "verifier_name_or_path": target,
        "trust_remote_code": bool(args.engine.engine_flags.switch("trust-remote-code")),
        "data_path": str(work),
        "hidden_states_path": str(args.folder.states),
        "save_path": str(checkpoints),
        "log_dir": str(work),
        # It insists on one answer to validate on. The drafter is judged by serving it.
        "train_data_ratio": 1 - 0.5 / len(kept),
    }
    if args.engine.hardware is Hardware.CPU:
        settings |= cpu.patch_trainer()
    is_eagle3 = args.job.method is Method.EAGLE3
    is_short = is_eagle3 and args.scale == plan.ON_A_CPU and not args.job.init
    if is_short:
        settings |= weight_init.SETTINGS
    if args.job.init:
        settings |= fine_tuning.settings(args.job.init, args, target)

    def trainer(drafter: Any, *arguments: Any) -> TimedTrainer:
        """A checkpoint of this run, if there is one, then replaces the weights."""
        drafter.float()  # Steps this small would be lost in a checkpoint's 16 bits.
        if is_short:
            weight_init.apply(drafter)
        elif is_eagle3 and args.job.init:
            fine_tuning.take_embeddings(drafter)
            fine_tuning.refit_vocabulary(drafter, counts)
        return TimedTrainer(drafter, *arguments, deadline=deadline, progress=progress)

    cli.Trainer = trainer
    cli.main(TrainConfig.from_flat(settings))

    last = max(checkpoints.glob("[0-9]*"), key=lambda path: int(path.name))
    _publish(last, args)
    return Trained.model_validate_json((last / _STATE).read_bytes())


class TimedTrainer(Trainer):  # type: ignore[misc]
    """Ends at a deadline. Its checkpoints are numbered by step, and a kill never leaves half of one."""

    def __init__(self, *arguments: Any, deadline: float, progress: Progress) -> None:
        super().__init__(*arguments)
        self._deadline, self._progress_bar = deadline, progress
        earlier = self.checkpointer.prev_path
        self._state = Trained.model_validate_json((earlier / _STATE).read_bytes()) if earlier else Trained()
        self._stepped_at = self._saved_at = time.monotonic()
        self.model.register_forward_hook(lambda _model, _batch, output: self._note_loss(output[1].item()))

    def run_training(self) -> None:
        self._set_learning_rate()
        while self._state.progress < 1:
            self.train_epoch(self._state.steps, step_callback=self._after_step)  # The number seeds the order.
        self._save()
        self._progress_bar.finish(self._summary())

    def _note_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise DraftlaneError(f"The loss became {loss} at step {self._state.steps + 1}.")
        self._state.loss += (loss - self._state.loss) / min(self._state.steps + 1, 20)

    def _after_step(self) -> None:
        state, now = self._state, time.monotonic()
        state.steps += 1
        state.epochs += 1 / len(self.train_loader)
        took, left = now - self._stepped_at, max(0.0, self._deadline - now)
        by_clock = state.progress + (1 - state.progress) * took / (took + left)
        state.progress = min(1.0, state.steps / MIN_STEPS, max(by_clock, state.epochs / plan.MAX_EPOCHS))
        self._stepped_at = now
        self._set_learning_rate()
        self._progress_bar.show(self._summary())
        if state.progress >= 1:
            self.config: Any = self.config._replace(max_steps=self.global_step)
        elif now > self._saved_at + CHECKPOINT_SECONDS:
            self._save()

    def _set_learning_rate(self) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.config.lr * plan.learning_rate_share(self._state.progress)

    def _save(self) -> None:
        folder = self.checkpointer.path
        older, new = list(folder.glob("[0-9]*")), folder / str(self._state.steps)
        if new in older:
            return
        self.checkpointer.save_checkpoint(self.model, self.optimizers, "partial")
        (folder / "partial" / _STATE).write_text(self._state.model_dump_json())
        (folder / "partial").rename(new)
        for checkpoint in older:
            shutil.rmtree(checkpoint)
        self._saved_at = time.monotonic()

    def _summary(self) -> str:
        return f"Step {self._state.steps:,}, epoch {self._state.epochs:.1f}, loss {self._state.loss:.2f}"


def _write_dataset(kept: list[samples.Sample], counts: Counter[int], folder: Path) -> None:
    """Only answers are learnt, and their commonest tokens become the drafter's vocabulary."""
    columns = {
        "input_ids": [sample.tokens.numpy() for sample in kept],
        "loss_mask": [(torch.arange(len(sample.tokens)) >= sample.prompt_tokens).numpy() for sample in kept],
        "seq_len": [len(sample.tokens) for sample in kept],
    }
    Dataset.from_dict(columns).with_format("torch").save_to_disk(str(folder))
    torch.save(dict(counts), folder / "token_freq.pt")


def _target_folder(args: StageArgs) -> str:
    """Given a name, the trainer would read the embeddings of the main branch, whatever --revision says."""
    if Path(args.job.model).is_dir():
        return args.job.model
    cache = args.engine.engine_flags.text("download-dir")
    small = ["*.json", "*.txt", "*.model", "*.jinja", "*.py"]  # vLLM has fetched the weights.
    return snapshot_download(
        args.job.model, revision=args.job.revision, cache_dir=cache, allow_patterns=small
    )


def _publish(checkpoint: Path, args: StageArgs) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    config["speculators_config"]["verifier"]["name_or_path"] = args.job.model
    for file in (*checkpoint.glob("model*.safetensors*"), *checkpoint.glob("*.py")):
        shutil.copyfile(file, args.folder.path / file.name)
    (args.folder.path / "config.json").write_text(json.dumps(config, indent=2) + "\n")
