"""Gathers the facts, has the drafter chosen, and runs the checks."""

import logging
import os
from dataclasses import dataclass, replace
from functools import cache

from draftlane.engines.vllm.checks import check
from draftlane.engines.vllm.checks.finding import Finding, Severity
from draftlane.engines.vllm.flags import VllmFlags
from draftlane.engines.vllm.hardware_env import default_env
from draftlane.engines.vllm.installed import find_software
from draftlane.errors import DraftlaneError
from draftlane.planning import recipes
from draftlane.planning.checkpoints import drafters
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.checkpoints.folders import AccessError
from draftlane.planning.checkpoints.read import read_checkpoint
from draftlane.planning.choice import choose
from draftlane.planning.config import EngineConfig
from draftlane.planning.context import CheckContext
from draftlane.planning.devices import find_devices
from draftlane.planning.hardware import Hardware
from draftlane.planning.speculative_args import SpeculativeArgs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreflightResult:
    plan: EngineConfig
    setup: CheckContext
    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]


def review(
    model: str, ask: SpeculativeArgs, flags: VllmFlags, hardware: Hardware | None, skip_check: bool
) -> PreflightResult:
    """With `skip_check`, only a model that is missing or withheld still stops the launch."""
    # Without a value, --hf-token means the saved token, which the hub's client uses anyway.
    token = flags.text("hf-token") if flags.has_value("hf-token") else None
    with_tensors = flags.text("load-format") in (None, "auto", "hf", "safetensors", "fastsafetensors")

    @cache
    def read(name: str, revision: str | None, is_needed: bool = True) -> Checkpoint:
        try:
            return read_checkpoint(name, revision, token, with_tensors)
        except DraftlaneError as error:
            if isinstance(error, AccessError) or not (skip_check and is_needed):
                raise
            logger.warning("Going on unchecked: %s", error)
            return Checkpoint(name)

    target = read(model, flags.text("revision"))
    if (verifier := drafters.verifier(target)) and ask.method == "auto" and ask.drafter is None:
        # Like vLLM, take a `speculators` checkpoint for the pair that it names.
        ask, target = replace(ask, drafter=target.name), read(verifier, None)

    devices = find_devices(hardware)
    plain = CheckContext(target, devices, flags, dict(os.environ), find_software(target.architecture))
    choice = choose(ask, plain, lambda name: read(name, ask.options.get("revision"), name == ask.drafter))
    setup, published = choice.setup, recipes.find(target.name)
    plan = EngineConfig(
        model=target.name,
        hardware=devices.hardware,
        speculation=setup.speculation,
        why=choice.why,
        depth=ask.depth if setup.speculation else None,
        vllm_flags=setup.flags.argv,
        env=default_env(devices.hardware, published),
        tool_call_parser=published.tool_call_parser if published else None,
        reasoning_parser=published.reasoning_parser if published else None,
        drafter_context=setup.drafter_context,
    )
    return PreflightResult(plan, setup, [] if skip_check else check(setup))
