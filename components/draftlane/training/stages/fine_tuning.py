"""Makes an existing drafter the start of a run."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from speculators.convert.entrypoints import convert_model
from speculators.convert.utils import ensure_checkpoint_is_local
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

from draftlane.speculation.methods import Method
from draftlane.training.run import StageArgs


def settings(init: str, args: StageArgs, target: str) -> dict[str, Any]:
    """The drafter brings its own vocabulary. Given a size, the trainer would put another under its head."""
    start = _starting_checkpoint(init, args, target)
    return {"from_pretrained": str(start), "draft_vocab_size": None, "lr": args.scale.fine_tuning_rate}


def take_embeddings(drafter: Any) -> None:
    """Most EAGLE-3 heads share the target's and ship none, and the trainer then leaves them uninitialised."""
    if not drafter.config.embed_requires_grad:
        _reload_from_target(drafter, drafter.embed_tokens)


def refit_vocabulary(drafter: Any, counts: Mapping[int, int]) -> None:
    """The new answers' tokens take the places of those that no longer occur.

    A row of the head can be swapped only if the head is the target's own, and was not trained.
    """
    if not drafter.use_draft_vocab:
        return
    if not torch.allclose(drafter.lm_head.weight, drafter.verifier_lm_head.weight, rtol=0.01, atol=1e-4):
        return
    known = dict.fromkeys(drafter.t2d.nonzero().flatten().tolist(), 0)
    sizes = drafter.draft_vocab_size, drafter.verifier_vocab_size
    d2t, t2d = build_vocab_mappings_from_distribution({**known, **counts}, *sizes)
    drafter.load_vocab_mappings(t2d, d2t)
    _reload_from_target(drafter, drafter.lm_head)


def _reload_from_target(drafter: Any, layer: Any) -> None:
    layer.weight.fill_(torch.nan)  # The trainer's mark for weights that are still to be loaded.
    drafter.load_verifier_weights()


def _starting_checkpoint(init: str, args: StageArgs, target: str) -> Path:
    """In the trainer's format, and naming this target, which may be a fine-tune of the one that it named."""
    source, start = ensure_checkpoint_is_local(init), args.folder.work / "init"
    shutil.rmtree(start, ignore_errors=True)
    own = json.loads((source / "config.json").read_text())
    if "speculators_model_type" in own:
        start.mkdir()
        for file in (*source.glob("*.safetensors*"), *source.glob("pytorch_model*")):
            (start / file.name).symlink_to(file.resolve())
        config = own
    else:
        _convert(source, own, start, args, target)
        config = json.loads((start / "config.json").read_text())
        if "rope_parameters" in own:  # The converter knows only their older names.
            config["transformer_layer_config"]["rope_parameters"] = own["rope_parameters"]
    config["speculators_config"]["verifier"]["name_or_path"] = target
    (start / "config.json").write_text(json.dumps(config))
    return start


def _convert(source: Path, config: Mapping[str, Any], output: Path, args: StageArgs, target: str) -> None:
    layers = list(args.shape.aux_layers)
    if args.job.method is Method.DFLASH:
        convert_model(str(source), target, "dflash", str(output), aux_hidden_state_layer_ids=layers)
    else:
        options = {"norm_before_residual": config.get("norm_before_residual", False)}
        convert_model(
            str(source), target, "eagle3", str(output), eagle_aux_hidden_state_layer_ids=layers, **options
        )
