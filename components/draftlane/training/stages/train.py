"""Runs the trainer of `speculators` on the collected answers, by the clock."""

import json
import math
import shutil
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from huggingface_hub import snapshot_download
from speculators.train import cli
from speculators.train.config import TrainConfig
from speculators.train.trainer import Trainer

from draftlane.engines.vllm.flags import VllmFlags
from draftlane.errors import DraftlaneError
from draftlane.planning.hardware import Hardware
from draftlane.speculation.methods import Method
from draftlane.training import design
from draftlane.training.order import StageArgs
from draftlane.training.record import Trained
from draftlane.training.stages import cpu, head_start, samples
from draftlane.tuning.progress import StatusLine, duration

LEAST_STEPS = 8
"""However little time is left."""
CHECKPOINT_SECONDS = 120
_STATE = "progress.json"


def run(order: StageArgs, deadline: float, status: StatusLine) -> Trained:
    work, checkpoints = order.folder.work, order.folder.work / "checkpoints"
    kept = [samples.read(path) for path in order.folder.state_files()]
    _write_dataset(kept, work)
    longest = max(len(sample.tokens) for sample in kept)
    settings = design.trainer_settings(order.job.method, order.shape, order.scale, longest) | {
        "verifier_name_or_path": _target_folder(order),
        "trust_remote_code": "trust-remote-code" in VllmFlags.parse(order.plan.engine_flags),
        "data_path": str(work),
        "hidden_states_path": str(order.folder.states),
        "save_path": str(checkpoints),
        "log_dir": str(work),
        # It insists on one answer to validate on. The drafter is judged by serving it.
        "train_data_ratio": 1 - 0.5 / len(kept),
    }
    if order.plan.hardware is Hardware.CPU:
        settings |= cpu.mend_trainer()
    is_short = order.job.method is Method.EAGLE3 and order.scale == design.ON_A_CPU
    settings |= head_start.SETTINGS if is_short else {}
    cli.Trainer = partial(TimedTrainer, deadline=deadline, status=status, with_head_start=is_short)
    cli.main(TrainConfig.from_flat(settings))

    last = max(checkpoints.glob("[0-9]*"), key=lambda path: int(path.name))
    _publish(last, order)
    return Trained.model_validate_json((last / _STATE).read_bytes())


class TimedTrainer(Trainer):  # type: ignore[misc]
    """Ends at a deadline. Its checkpoints are numbered by step, and a kill never leaves half of one."""

    def __init__(self, *arguments: Any, deadline: float, status: StatusLine, with_head_start: bool) -> None:
        super().__init__(*arguments)
        self._deadline, self._status = deadline, status
        earlier = self.checkpointer.prev_path
        self._state = Trained.model_validate_json((earlier / _STATE).read_bytes()) if earlier else Trained()
        if with_head_start and not earlier:
            head_start.give(self.model)
        self._stepped_at = self._saved_at = time.monotonic()
        self.model.register_forward_hook(lambda _model, _batch, output: self._note_loss(output[1].item()))

    def run_training(self) -> None:
        self._set_learning_rate()
        while self._state.progress < 1:
            self.train_epoch(self._state.steps, step_callback=self._after_step)  # The number seeds the order.
        self._save()
        self._status.finish(self._summary())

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
        state.progress = min(1.0, state.steps / LEAST_STEPS, max(by_clock, state.epochs / design.MOST_EPOCHS))
        self._stepped_at = now
        self._set_learning_rate()
        self._status.show(f"{self._summary()}, at most {duration(left)} left")
        if state.progress >= 1:
            self.config: Any = self.config._replace(max_steps=self.global_step)
        elif now > self._saved_at + CHECKPOINT_SECONDS:
            self._save()

    def _set_learning_rate(self) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.config.lr * design.learning_rate_share(self._state.progress)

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


def _write_dataset(kept: list[samples.Sample], folder: Path) -> None:
    """Only answers are learnt, and their commonest tokens become the drafter's vocabulary."""
    columns = {
        "input_ids": [sample.tokens.numpy() for sample in kept],
        "loss_mask": [(torch.arange(len(sample.tokens)) >= sample.prompt_tokens).numpy() for sample in kept],
        "seq_len": [len(sample.tokens) for sample in kept],
    }
    Dataset.from_dict(columns).with_format("torch").save_to_disk(str(folder))
    counts = Counter(token for sample in kept for token in sample.answer.tolist())
    torch.save(dict(counts), folder / "token_freq.pt")


def _target_folder(order: StageArgs) -> str:
    """Given a name, the trainer would read the embeddings of the main branch, whatever --revision says."""
    if Path(order.job.model).is_dir():
        return order.job.model
    cache = VllmFlags.parse(order.plan.engine_flags).text("download-dir")
    small = ["*.json", "*.txt", "*.model", "*.jinja", "*.py"]  # vLLM has fetched the weights.
    return snapshot_download(
        order.job.model, revision=order.job.revision, cache_dir=cache, allow_patterns=small
    )


def _publish(checkpoint: Path, order: StageArgs) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    config["speculators_config"]["verifier"]["name_or_path"] = order.job.model
    for file in (*checkpoint.glob("model*.safetensors*"), *checkpoint.glob("*.py")):
        shutil.copyfile(file, order.folder.path / file.name)
    (order.folder.path / "config.json").write_text(json.dumps(config, indent=2) + "\n")
