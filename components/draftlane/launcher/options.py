"""The command line that all launch scripts share. Its help is in launch/lib/launch.sh.

Flags that are not the launcher's or the frontend's reach the worker as typed, and in their order.
"""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from draftlane.cluster.settings import LOOPBACK
from draftlane.engines.vllm.command_line import server_flags
from draftlane.engines.vllm.command_line.flag_table import all_flags
from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.engines.vllm.command_line.secrets import HUB_TOKEN, KEYS
from draftlane.errors import UsageError
from draftlane.launcher.frameworks import FRAMEWORKS
from draftlane.planning.devices import detect
from draftlane.planning.flags import Flag, Flags
from draftlane.planning.hardware import Hardware

_CPU_DEFAULTS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "ngram")
_GPU_DEFAULTS = ("meta-llama/Meta-Llama-3.1-8B-Instruct", "eagle3:yuhuili/EAGLE3-LLaMA3.1-Instruct-8B")

SECRETS = KEYS | HUB_TOKEN
_SAME_FLAGS = {"--host": "--http-host", "--port": "--http-port", "--ssl-certfile": "--tls-cert-path"}
HTTP_FLAGS = {"--http-host", "--http-port"}
NODE_FLAGS = {"--role", "--head", "--interface", "--rdma-devices"}
FRONTEND_FLAGS = {
    "--api-keys-file",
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
    "--max-answer-logprobs",
    "--max-requests",
    "--max-held-bytes",
    "--share-memory",
    "--otlp-traces-endpoint",
    "--remote-prefill",
    "--record",
    "--record-sample",
    "--record-max-size",
    "--client-timeout",
    "--drain-delay",
    *(f"--{name}" for name in (*server_flags.FRONTEND, *KEYS)),
}
FOR_FRONTEND_AND_WORKER = {"--share-memory", "--otlp-traces-endpoint"}
DRAFTER_FLAGS = {"--speculate", *(f"--{name}" for name in server_flags.DRAFTER)}
"""Each of these chooses a drafter. A prefill worker needs them too, because a drafter's KV travels."""
DRAFTING_FLAGS = {"--ngram-memory", "--ngram-state", "--mix-ngram", "--no-mix-ngram"}
"""Only a worker that drafts has a use for these."""
SPECULATION_FLAGS = DRAFTER_FLAGS | DRAFTING_FLAGS | {"--depth", "--max-depth"}

_LAUNCHER_FLAGS = (
    HTTP_FLAGS | NODE_FLAGS | {"--model", "--request-plane", "--gpus", "--framework", "--dry-run"}
)
_SHARED_WITH_WORKER = {"--hardware", "--engine", "--served-model-name", "--lane", "--weight"}
WORKER_FLAGS = {
    "--acceptance-window",
    "--connector",
    "--kv-offloading-dir",
    "--probe-host",
    "--probe-port",
    "--shared-namespace",
    "--skip-check",
}
"""The rest of the worker's own. Whatever is left after them must be vLLM's."""
OUR_FLAGS = _LAUNCHER_FLAGS | FRONTEND_FLAGS | SPECULATION_FLAGS | _SHARED_WITH_WORKER | WORKER_FLAGS
_SWITCHES = {"--dry-run", "--mix-ngram", "--no-mix-ngram", "--skip-check"}
NARGS = {flag: 0 if flag in _SWITCHES else None for flag in OUR_FLAGS - all_flags().by_spelling.keys()}
"""Of the flags that vLLM does not have."""


@dataclass(frozen=True)
class Options:
    flags: Flags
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
        return _values(self.flags).get(flag, "")

    def given(self, flags: Collection[str]) -> list[Flag]:
        return [flag for flag in self.flags if long_name(flag) in flags]

    def refuse(self, flags: Collection[str], reason: str) -> None:
        if given := self.given(flags):
            raise UsageError(f"{given[0].spelling} {reason}")

    def frontend_flags(self) -> list[str]:
        return [word for flag in self.given(FRONTEND_FLAGS) for word in flag.argv]

    def for_worker(self, without: Collection[str] = ()) -> list[Flag]:
        withheld = {*_LAUNCHER_FLAGS, *(FRONTEND_FLAGS - FOR_FRONTEND_AND_WORKER), *without}
        return [flag for flag in self.flags if long_name(flag) not in withheld]

    def worker_flags(self, without: Collection[str] = ()) -> list[str]:
        words = [word for flag in self.for_worker(without) for word in flag.argv]
        if self.default_drafter and "--speculate" not in without and not self.given(DRAFTER_FLAGS):
            words += ["--speculate", self.default_drafter]
        return words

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


def read_words(words: Sequence[str]) -> Flags:
    flags = read_flags(words, NARGS)
    for flag in flags:
        name = long_name(flag)
        takes_a_value = flag.spelling in NARGS and name not in _SWITCHES
        if (takes_a_value or name in _LAUNCHER_FLAGS - _SWITCHES) and not any(flag.values):
            raise UsageError(f"{flag.spelling} needs a value")
        if name in _LAUNCHER_FLAGS and len(flag.values) > (0 if name in _SWITCHES else 1):
            stray = flag.values[-1]
            raise UsageError(f"'{stray}' is not a flag; to serve that model, say --model {stray}")
    return flags


def long_name(flag: Flag) -> str:
    """The one spelling that stands for it in the sets above."""
    name = f"--{flag.name}"
    return _SAME_FLAGS.get(name, name)


def parse_options(flags: Flags) -> Options:
    values = _values(flags)
    framework = values.get("--framework", "vllm").lower()
    if framework not in ("vllm", *FRAMEWORKS):
        raise UsageError(f"--framework is '{framework}'; use one of vllm, {', '.join(FRAMEWORKS)}")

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
        flags=flags,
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


def choose_hardware(named: str | None = None) -> Hardware:
    if not named:
        return detect()
    if named not in tuple(Hardware):
        raise UsageError(f"--hardware is '{named}'; use one of {', '.join(Hardware)}")
    return Hardware(named)


def _values(flags: Flags) -> dict[str, str]:
    return {long_name(flag): flag.values[0] if flag.values else "" for flag in flags}


def _parse_gpus(listed: str | None, hardware: Hardware) -> list[str]:
    if not listed:
        return []
    if hardware is Hardware.CPU:
        raise UsageError("--gpus was given, and the hardware is cpu; drop it, or check --hardware")
    gpus = listed.split(",")
    if not re.fullmatch(r"[0-9]+(,[0-9]+)*", listed) or len(set(gpus)) < len(gpus):
        raise UsageError(f"--gpus is '{listed}'; list each GPU once by its number, as in 0,1,2,3")
    return gpus
