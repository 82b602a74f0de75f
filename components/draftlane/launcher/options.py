"""The command line that all launch scripts share. Its help is in launch/lib/launch.sh.

argparse cannot do this: flags that we do not know must reach the worker as typed, and in their order.
"""

import os
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from draftlane.cluster.settings import LOOPBACK
from draftlane.engines.vllm.command_line import server_flags
from draftlane.engines.vllm.command_line.flag_table import all_flags, spellings_of
from draftlane.engines.vllm.command_line.launch_line import spelt_out
from draftlane.errors import UsageError
from draftlane.launcher.frameworks import FRAMEWORKS
from draftlane.planning.devices import detect
from draftlane.planning.hardware import Hardware

_CPU_DEFAULTS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "ngram")
_GPU_DEFAULTS = ("meta-llama/Meta-Llama-3.1-8B-Instruct", "eagle3:yuhuili/EAGLE3-LLaMA3.1-Instruct-8B")

SECRET_FLAGS = {
    "--api-key": "DRAFTLANE_API_KEY",
    "--admin-key": "DRAFTLANE_ADMIN_KEY",
    "--metrics-key": "DRAFTLANE_METRICS_KEY",
    "--hf-token": "HF_TOKEN",
}
_SAME_FLAGS = {"--host": "--http-host", "--port": "--http-port", "--ssl-certfile": "--tls-cert-path"}
HTTP_FLAGS = {"--http-host", "--http-port"}
NODE_FLAGS = {"--role", "--head", "--interface", "--rdma-devices"}
FRONTEND_FLAGS = {
    "--api-keys-file",
    "--api-server-count",
    "-asc",
    "--tls-cert-path",
    "--tls-key-path",
    "--max-body-bytes",
    "--max-json-depth",
    "--max-json-items",
    "--max-prompt-bytes",
    "--max-prediction-bytes",
    "--max-schema-bytes",
    "--max-images",
    "--max-image-bytes",
    "--max-image-pixels",
    "--max-choices",
    "--max-prompt-logprobs",
    "--max-requests",
    "--client-timeout",
    "--drain-delay",
    *spellings_of(*server_flags.FRONTEND),
}
DRAFTER_FLAGS = {"--speculate", *spellings_of(*server_flags.DRAFTER)}
"""Each of these chooses a drafter. A prefill worker needs them too, because a drafter's KV travels."""
DRAFTING_FLAGS = {"--ngram-memory", "--mix-ngram", "--no-mix-ngram"}
"""Only a worker that drafts has a use for these."""
SPECULATION_FLAGS = DRAFTER_FLAGS | DRAFTING_FLAGS | {"--depth", "--max-depth"}

_LAUNCHER_FLAGS = HTTP_FLAGS | NODE_FLAGS | {"--model", "--request-plane", "--gpus", "--framework"}
_SHARED_WITH_WORKER = {"--hardware", "--engine", "--served-model-name", "--lane", "--weight"}
WORKER_FLAGS = {
    "--acceptance-window",
    "--connector",
    "--probe-host",
    "--probe-port",
    "--shared-namespace",
    "--skip-check",
}
"""The rest of the worker's own. Whatever is left after them must be vLLM's."""
OUR_FLAGS = _LAUNCHER_FLAGS | FRONTEND_FLAGS | SPECULATION_FLAGS | _SHARED_WITH_WORKER | WORKER_FLAGS
_SWITCHES = {"--mix-ngram", "--no-mix-ngram", "--skip-check", *all_flags().switches}
_TAKE_A_VALUE = OUR_FLAGS - _SWITCHES


@dataclass(frozen=True)
class Argument:
    """A flag that we know, with its value; or else a single word."""

    name: str
    """With hyphens for underscores, and without a value."""
    value: str
    words: tuple[str, ...]
    """As typed."""

    def is_among(self, flags: Collection[str]) -> bool:
        """vLLM also takes one field at a time, as in `--speculative-config.method`."""
        return self.name in flags or self.name.partition(".")[0] in DRAFTER_FLAGS.intersection(flags)


@dataclass(frozen=True)
class Options:
    arguments: Sequence[Argument]
    framework: str
    model: str
    default_drafter: str | None
    """Only the default model has one. For another, the worker chooses."""
    hardware: Hardware
    gpus: Sequence[str]
    http_host: str
    http_port: int
    request_plane: str
    dry_run: bool

    def value(self, flag: str) -> str:
        """The last one given, or the empty string."""
        return _values(self.arguments).get(flag, "")

    def given(self, flags: Collection[str]) -> list[Argument]:
        return [argument for argument in self.arguments if argument.is_among(flags)]

    def refuse(self, flags: Collection[str], reason: str) -> None:
        if given := self.given(flags):
            raise UsageError(f"{given[0].name} {reason}")

    def frontend_flags(self) -> list[str]:
        return [word for each in self.given(FRONTEND_FLAGS) for word in (each.name, each.value) if word]

    def worker_arguments(self, without: Collection[str] = ()) -> list[Argument]:
        withheld = {*_LAUNCHER_FLAGS, *FRONTEND_FLAGS, "--dry-run", *without}
        return [argument for argument in self.arguments if not argument.is_among(withheld)]

    def worker_flags(self, without: Collection[str] = ()) -> list[str]:
        flags = [word for argument in self.worker_arguments(without) for word in argument.words]
        if self.default_drafter and "--speculate" not in without and not self.given(DRAFTER_FLAGS):
            flags += ["--speculate", self.default_drafter]
        return flags

    @property
    def served_name(self) -> str:
        return self.value("--served-model-name") or self.model

    @property
    def is_simulated(self) -> bool:
        return self.value("--engine") == "sim"

    @property
    def frontend_url(self) -> str:
        scheme = "https" if self.value("--tls-cert-path") else "http"
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.http_host, self.http_host)
        if ":" in host:
            host = f"[{host}]"
        return f"{scheme}://{host}:{self.http_port}"


def parse_options(words: Sequence[str]) -> Options:
    if words and not words[0].startswith("-"):
        raise UsageError(f"'{words[0]}' is not a flag; to serve that model, say --model {words[0]}")
    framework = _values(list(_scan(words, ["--framework"]))).get("--framework", "vllm").lower()
    if framework not in ("vllm", *FRAMEWORKS):
        raise UsageError(f"--framework is '{framework}'; use one of vllm, {', '.join(FRAMEWORKS)}")
    if framework == "vllm":  # The drafter's flags stay as they were typed, and so do another engine's.
        words = spelt_out(words, dict.fromkeys(OUR_FLAGS - DRAFTER_FLAGS))
    arguments = list(_scan(words, _TAKE_A_VALUE))
    values = _values(arguments)

    port = values.get("--http-port") or os.environ.get("DYN_HTTP_PORT") or "8000"
    if not re.fullmatch(r"[1-9][0-9]{0,4}", port) or int(port) > 65535:
        raise UsageError(f"the HTTP port is '{port}'; give --http-port a number from 1 to 65535")
    request_plane = values.get("--request-plane", "tcp")
    if request_plane not in ("tcp", "nats"):
        raise UsageError(f"--request-plane is '{request_plane}'; use tcp or nats")
    hardware = choose_hardware(values.get("--hardware"))
    default_model, default_drafter = _CPU_DEFAULTS if hardware is Hardware.CPU else _GPU_DEFAULTS
    model = values.get("--model") or os.environ.get("DRAFTLANE_MODEL") or default_model
    return Options(
        arguments=arguments,
        framework=framework,
        model=model,
        default_drafter=default_drafter if model == default_model else None,
        hardware=hardware,
        gpus=_parse_gpus(values.get("--gpus"), hardware),
        http_host=values.get("--http-host", LOOPBACK),
        http_port=int(port),
        request_plane=request_plane,
        dry_run="--dry-run" in values,
    )


def split_secrets(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The words that may stay, and the variables that stand for the rest."""
    kept: list[str] = []
    secrets = {}
    flag = ""
    for argument in _scan(words, SECRET_FLAGS):
        if argument.name.startswith("-"):
            flag = argument.name
        if argument.name in SECRET_FLAGS:
            secrets[SECRET_FLAGS[flag]] = argument.value
        elif flag == "--api-key":  # As in vLLM, it takes several.
            secrets[SECRET_FLAGS[flag]] += f"\n{argument.words[0]}"
        else:
            kept += argument.words
    return kept, secrets


def choose_hardware(named: str | None = None) -> Hardware:
    if not named:
        return detect()
    if named not in tuple(Hardware):
        raise UsageError(f"--hardware is '{named}'; use one of {', '.join(Hardware)}")
    return Hardware(named)


def _scan(words: Sequence[str], take_a_value: Collection[str]) -> Iterator[Argument]:
    rest = deque(words)
    while rest:
        word = rest.popleft()
        flag, equals, value = word.partition("=")
        name = flag.replace("_", "-")
        argument = Argument(_SAME_FLAGS.get(name, name), value, (word,))
        if argument.is_among(take_a_value):
            if not equals and rest:
                value = rest.popleft()
                argument = Argument(argument.name, value, (word, value))
            if not value or value.startswith("--"):
                raise UsageError(f"{flag} needs a value")
        yield argument


def _values(arguments: Sequence[Argument]) -> dict[str, str]:
    return {argument.name: argument.value for argument in arguments}


def _parse_gpus(listed: str | None, hardware: Hardware) -> list[str]:
    if not listed:
        return []
    if hardware is Hardware.CPU:
        raise UsageError("--gpus was given, and the hardware is cpu; drop it, or check --hardware")
    gpus = listed.split(",")
    if not re.fullmatch(r"[0-9]+(,[0-9]+)*", listed) or len(set(gpus)) < len(gpus):
        raise UsageError(f"--gpus is '{listed}'; list each GPU once by its number, as in 0,1,2,3")
    return gpus
