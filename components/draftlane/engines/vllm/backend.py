"""vLLM behind the `Backend` protocol. Only `create_engine` imports vLLM itself."""

import logging
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from draftlane.engines.base import Backend, Engine
from draftlane.engines.config import build_config
from draftlane.engines.vllm import environment
from draftlane.engines.vllm.command_line import server_flags
from draftlane.engines.vllm.command_line.speculative_config import read_speculative_args
from draftlane.engines.vllm.plan import capabilities, checks
from draftlane.engines.vllm.plan.checks.loading import unread_drafters
from draftlane.engines.vllm.plan.checks.ngram import falls_back
from draftlane.engines.vllm.plan.checks.release import known_version
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.engines.vllm.plan.installed import find_software
from draftlane.engines.vllm.plan.memory import weights_per_device
from draftlane.engines.vllm.plan.resolve import resolve
from draftlane.engines.vllm.plan.transfer_flags import (
    refuse_lost_offloading,
    transfer_env,
    with_transfer_config,
)
from draftlane.errors import DraftlaneError
from draftlane.planning import recipes
from draftlane.planning.args import EngineArgs
from draftlane.planning.checkpoints import drafters
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.checkpoints.folders import AccessError
from draftlane.planning.checkpoints.read import read_checkpoint
from draftlane.planning.choice import candidates
from draftlane.planning.config import EngineConfig, PreflightResult
from draftlane.planning.devices import find_devices
from draftlane.planning.ngram import refuse_memory_above_the_machines

log = logging.getLogger(__name__)

_SAFETENSORS_FORMATS = (None, "auto", "hf", "safetensors", "fastsafetensors")


class VllmBackend(Backend):
    def check(self, args: EngineArgs) -> PreflightResult:
        return self.inspect(args)[0]

    def inspect(self, args: EngineArgs) -> tuple[PreflightResult, CheckContext]:
        """`check`, together with the checkpoints and settings that the rules saw."""
        context, why = _gather_and_resolve(args)
        published = recipes.find(context.target.name)
        # Which vLLM and which drafter run belongs in the log even when nothing is checked.
        always = (known_version, falls_back, unread_drafters)
        findings = checks.check(context, always if args.skip_check else checks.RULES)
        config = build_config(
            args,
            context.speculation,
            why,
            model=context.target.name,
            hardware=context.hardware,
            flags=context.flags,
            env=recipes.default_env(context.hardware, published) | transfer_env(context),
            drafter_context=context.drafter_context,
            drafter_overrides=context.drafter_overrides,
            full_context=context.max_model_len if context.fits_context else None,
            auto_candidates=context.auto_candidates,
            published=published,
        )
        result = PreflightResult(
            config,
            findings=findings,
            candidates=[str(drafter) for drafter, _ in candidates(context.served, context.hardware)],
            weight_bytes_per_device=weights_per_device(context),
            device_bytes=context.devices.memory,
        )
        return result, context

    def create_engine(self, config: EngineConfig) -> Engine:
        # Draftlane keeps vLLM on loopback. Told no address, vLLM finds one that other nodes can reach.
        host = {"VLLM_HOST_IP": ""} if config.engine_flags.spans_nodes else {}
        environment.prepare({**host, **config.env})
        capabilities.require_selected()

        from draftlane.engines.vllm.driver.engine import VllmEngine

        return VllmEngine(config)


def _gather_and_resolve(args: EngineArgs) -> tuple[CheckContext, str]:
    """With `--skip-check`, only a model that is missing or withheld still stops the launch."""
    flags = args.engine_flags
    server_flags.refuse_unserved(flags)
    refuse_lost_offloading(args)
    requested = read_speculative_args(args, flags)
    flags = flags.without(*server_flags.DRAFTER)
    flags = with_transfer_config(flags, args.role, args.connector)

    # Without a value, --hf-token means the saved token, which the hub's client uses anyway.
    token = flags.text("hf-token") if flags.has_value("hf-token") else None
    with_tensors = flags.text("load-format") in _SAFETENSORS_FORMATS

    @cache
    def read(name: str, revision: str | None, may_skip: bool) -> Checkpoint:
        try:
            return read_checkpoint(name, revision, token, with_tensors)
        except DraftlaneError as error:
            if isinstance(error, AccessError) or not may_skip:
                raise
            log.warning("Going on unchecked: %s", error)
            return Checkpoint(name)

    def read_drafter(name: str) -> Checkpoint:
        """`auto` passes over a drafter that it cannot read, with or without `--skip-check`."""
        if "subfolder" in requested.options and not Path(args.model).is_dir():
            return Checkpoint(name)  # inside a repository on the hub, where only vLLM looks
        return read(name, requested.options.get("revision"), args.skip_check and name == requested.drafter)

    target = read(args.model, flags.text("revision"), args.skip_check)
    verifier = drafters.verifier(target)
    if verifier and requested.method == "auto" and requested.drafter is None:
        # Like vLLM, take a `speculators` checkpoint for the pair that it names.
        requested = replace(requested, drafter=target.name)
        target = read(verifier, None, args.skip_check)

    devices = find_devices(args.hardware)
    software = find_software(target.architecture, devices.hardware)
    if devices.are_local:
        refuse_memory_above_the_machines(requested)
    plain = CheckContext(target, devices, flags, dict(os.environ), software)
    return resolve(requested, plain, read_drafter, args.role)
