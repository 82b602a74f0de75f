"""`--framework`: an upstream Dynamo worker that runs the engine, and our worker that makes it a lane."""

import os
import subprocess
from dataclasses import replace
from secrets import token_hex

from draftlane.cluster.settings import DYNAMO_LISTENERS, node_address
from draftlane.engines.vllm.command_line import server_flags
from draftlane.errors import DraftlaneError, UsageError
from draftlane.launcher import devices
from draftlane.launcher.frameworks import FRAMEWORKS, drafter_flags, read_speculate
from draftlane.launcher.options import SPECULATION_FLAGS, WORKER_FLAGS, Options, long_name
from draftlane.launcher.output import say
from draftlane.launcher.plan import Component, fill
from draftlane.launcher.script import Script
from draftlane.planning.hardware import Hardware
from draftlane.planning.speculative_args import SHARED_NGRAM, SpeculativeArgs
from draftlane.speculation.methods import Method

_PYTHON = "DRAFTLANE_FRAMEWORK_PYTHON"
_FOR_OUR_WORKER = {
    *WORKER_FLAGS,
    *("--hardware", "--served-model-name", "--lane", "--weight", "--share-memory"),
    *("--chat-template", "--tool-call-parser", "--reasoning-parser"),
    *(f"--{name}" for name in (*server_flags.API, *server_flags.ALREADY_SO)),
}
_FOR_BOTH = ("--revision", "--trust-remote-code")
_FIND_VERSION = """
import importlib.metadata, importlib.util, sys
assert importlib.util.find_spec(f"dynamo.{sys.argv[1]}")
print(importlib.metadata.version(sys.argv[2]))
"""


def check(script: Script, options: Options) -> None:
    """What can be refused before setup."""
    name = options.framework
    options.refuse(["--engine"], f"cannot go with --framework {name}, which chooses the engine; drop one")
    options.refuse(
        SPECULATION_FLAGS - {"--speculate", "--depth"},
        f"is for vLLM; with --framework {name}, use --speculate and --depth, or that engine's own flags",
    )
    if name == "trtllm" and options.hardware is not Hardware.CUDA:
        problem = f"TensorRT-LLM needs an NVIDIA GPU, and the hardware is {options.hardware}"
        if not options.dry_run:
            raise UsageError(f"{problem}; use --framework vllm or sglang")
        say(f"A real run would stop here: {problem}")
    _requested(options)
    if not options.dry_run:
        _version(_python(script), name)


def pair(script: Script, options: Options) -> list[Component]:
    """The upstream worker comes first, so that it stops last."""
    name, share, requested = options.framework, devices.whole(options), _requested(options)
    if requested.method == "off" and _is_left_to_us(options):
        say(f"Serving without a drafter. {SHARED_NGRAM}")
    python = _python(script)
    ours, theirs = _divide(options)
    if requested.method != "auto":
        ours += ["--speculate", str(requested)]
    if not options.dry_run:
        ours += ["--engine-version", _version(python, name)]
    namespace = f"{name}-{token_hex(4)}"  # No other launch in this cluster has it.
    placeholders = {
        "PYTHON": [python],
        "ENDPOINT": [f"dyn://{namespace}.backend.generate"],
        "UPSTREAM_FLAGS": [*drafter_flags(name, requested), *theirs],
        "LANE_FLAGS": ours,
    }
    variables = {each: os.environ.get(each, node_address()) for each in DYNAMO_LISTENERS}
    if options.hardware is Hardware.CPU and name == "sglang":
        share = replace(share, variables={"SGLANG_USE_CPU_ENGINE": "1"}, flags=("--device", "cpu"))
    upstream = f"{name} worker"
    return [
        Component(
            upstream,
            fill(upstream, script, options, share, placeholders),
            {**variables, **share.variables},
            ready_with="lane worker",
        ),
        Component("lane worker", fill("lane worker", script, options, share, placeholders), {}),
    ]


def _python(script: Script) -> str:
    return os.environ.get(_PYTHON) or script.python


def _requested(options: Options) -> SpeculativeArgs:
    """It is `auto` where the engine's own flags choose the drafter."""
    name, speculate = options.framework, options.value("--speculate")
    own = [flag.spelling for flag in options.given(FRAMEWORKS[name].own_drafter_flags)]
    if own:
        if speculate != "off":
            options.refuse(["--speculate", "--depth"], f"cannot go with {own[0]}; choose the drafter there")
        return SpeculativeArgs()
    if speculate in ("", "auto"):  # Our recipes name drafters in vLLM's formats.
        speculate = options.default_drafter or "ngram"
    requested = read_speculate(name, speculate, options.value("--depth"))
    if name == "sglang" and requested.method is Method.NGRAM and options.value("--share-memory") != "all":
        if _is_left_to_us(options):
            return SpeculativeArgs("off")
        raise UsageError(SHARED_NGRAM)
    return requested


def _is_left_to_us(options: Options) -> bool:
    return options.value("--speculate") in ("", "auto") and not options.value("--depth")


def _divide(options: Options) -> tuple[list[str], list[str]]:
    """The words for our worker, and those for upstream's, which does not share vLLM's abbreviations."""
    ours: list[str] = []
    theirs: list[str] = []
    for flag in options.for_worker(without=SPECULATION_FLAGS):
        if long_name(flag) in (*_FOR_OUR_WORKER, *_FOR_BOTH):
            ours += flag.tokens
        if long_name(flag) not in _FOR_OUR_WORKER:
            theirs += flag.tokens
    return ours, theirs


def _version(python: str, name: str) -> str:
    package = FRAMEWORKS[name].package
    fix = (
        f"set {_PYTHON} to a Python that has ai-dynamo[{name}], "
        f"or use an image from `container/build.sh --framework {name}`"
    )
    try:
        found = subprocess.run([python, "-c", _FIND_VERSION, name, package], capture_output=True, text=True)
    except OSError as error:
        raise DraftlaneError(f"cannot run {python} ({error.strerror}); {fix}") from None
    if found.returncode:
        raise DraftlaneError(f"{python} lacks {package} or Dynamo's worker for it; {fix}")
    return found.stdout.strip()
