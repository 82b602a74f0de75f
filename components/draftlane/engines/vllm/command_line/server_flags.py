"""What becomes of each flag of vLLM's API server, which Draftlane divides between frontend and workers.

The commands themselves read `FRONTEND` and `WORKER`. A test holds these lists to the tables of vLLM's flags.
"""

import json

from draftlane.engines.vllm.command_line.flag_table import all_flags
from draftlane.errors import UsageError
from draftlane.planning.flags import Flag, Flags

FRONTEND = (
    "allow-credentials",
    "allowed-headers",
    "allowed-methods",
    "allowed-origins",
    "api-key",
    "api-server-count",
    "disable-access-log-for-endpoints",
    "disable-uvicorn-access-log",
    "host",
    "middleware",
    "port",
    "root-path",
    "ssl-ca-certs",
    "ssl-cert-reqs",
    "ssl-certfile",
    "ssl-ciphers",
    "ssl-keyfile",
    "uvicorn-log-level",
)
"""They concern the listener, whatever models are behind it."""
WORKER = ("chat-template", "config", "headless", "lora-modules", "tool-call-parser")
DRAFTER = ("speculative-config", "spec-method", "spec-model", "spec-tokens")

SHAPE_ANSWERS = (
    "anthropic-disabled-thinking-effort",
    "chat-template-content-format",
    "cohere-format",
    "default-chat-template-kwargs",
    "exclude-tools-when-tool-choice-none",
    "reasoning-effort-map",
    "response-role",
    "return-tokens-as-token-ids",
    "tool-parser-plugin",
    "tool-strict-level",
    "trust-request-chat-template",
)
"""Workers that differ in one of these cannot stand in for each other, so they enter a lane's name."""
API = (
    *SHAPE_ANSWERS,
    "enable-force-include-usage",
    "enable-log-deltas",
    "enable-log-outputs",
    "enable-prompt-tokens-details",
    "fingerprint-mode",
    "fingerprint-value",
    "log-error-stack",
    "max-log-len",
    "max-tokenize-tokens",
    "sse-keep-alive-interval",
)
"""A worker's lane takes them to the frontend, where vLLM's API server reads them."""

SHAPE_THE_MODEL = (
    "code-revision",
    "hf-config-path",
    "hf-overrides",
    "interleave-mm-strings",
    "reasoning-parser-plugin",
    "tokenizer",
    "tokenizer-mode",
    "tokenizer-revision",
)
"""The engine's flags that make it another model, or give it other tokens. They too enter a lane's name."""
SHAPE_SAMPLING = (
    "generation-config",
    "kv-cache-dtype",
    "logits-processors",
    "logprobs-mode",
    "max-logprobs",
    "override-generation-config",
    "reasoning-config",
    "structured-outputs-config",
)
"""Workers that differ in these can take over each other's streams, but may answer differently."""
READ_BY_THE_RENDERER = (
    "enable-log-requests",
    "hf-overrides",
    "interleave-mm-strings",
    "max-logprobs",
    "override-generation-config",
    "reasoning-parser-plugin",
    "tokenizer-mode",
    "trust-remote-code",
)
"""The engine's flags that vLLM's API server also reads."""

ALREADY_SO = (
    "disable-fastapi-docs",
    "disable-log-stats",
    "enable-auto-tool-choice",
    "enable-request-id-headers",
    "enable-ssl-refresh",
)
"""They ask for what Draftlane always does. It logs no statistics, and a parser is enough for tool calls."""

_NO_GRPC = "Draftlane serves HTTP only; drop it"
_OWN_BALANCER = "Draftlane's router spreads the load; start a `draftlane worker` for each replica"
_NO_SCALE_OUT = "vLLM's scale-out routes are not served; drop it, and send token ids to /v1/completions"
_FIXED_HEADERS = "a request's headers are limited to 64 KiB in all; drop it"
REFUSED = {
    "cohere-is-reasoning-model": "Cohere's API is not served; drop it",
    "data-parallel-multi-port-external-lb": _OWN_BALANCER,
    "data-parallel-supervisor-port": _OWN_BALANCER,
    "dp-supervisor-probe-failure-threshold": _OWN_BALANCER,
    "dp-supervisor-probe-interval-s": _OWN_BALANCER,
    "dp-supervisor-probe-timeout-s": _OWN_BALANCER,
    "enable-flash-late-interaction": "it is for scoring models, and Draftlane serves generation; drop it",
    "enable-offline-docs": "Swagger's pages are not served; drop it",
    "enable-per-request-metrics": "the access log has each request's times; drop it",
    "enable-prompt-token-ids": "a client cannot set `kv_transfer_params`; send token ids to /v1/completions",
    "enable-scale-out": _NO_SCALE_OUT,
    "enable-server-load-tracking": "/load is not served; drop it, and read /metrics or /draftlane/status",
    "enable-tokenizer-info-endpoint": "/tokenizer_info is not served; drop it",
    "endpoint-plugin-stop-timeout": "the frontend loads no endpoint plugins; drop it",
    "grpc": _NO_GRPC,
    "grpc-port": _NO_GRPC,
    "h11-max-header-count": _FIXED_HEADERS,
    "h11-max-incomplete-event-size": _FIXED_HEADERS,
    "headless-client-handshake-address": "it is for vLLM's Rust frontend; drop it",
    "kv-events-config": "Draftlane sets it, to route by those events; drop it",
    "mm-encoder-only": "a worker runs the whole model; drop it",
    "mm-tensor-refs-config": _NO_SCALE_OUT,
    "skip-tokenizer-init": "a worker gives the frontend its tokenizer; drop it",
    "tokens-only": _NO_SCALE_OUT,
    "tool-server": "the frontend runs no tools; drop it, and let the client run them",
    "trust-request-mm-kwargs": "a request cannot set how images are processed; use --mm-processor-kwargs",
    "uds": "the frontend listens on TCP only; use --host and --port",
}
_GENERATION_ONLY = {"runner": ("auto", "generate"), "convert": ("auto", "none")}
_SAME_AS_NONE = (False, "", "None", "auto", "{}")
_OUR_SPELLINGS = {"host": "--http-host", "port": "--http-port"}


def refuse_unserved(flags: Flags) -> None:
    """For the flags that a worker has left for its engine. `--skip-check` does not get past these."""
    for flag in flags:
        if flag.name in REFUSED and flag.value is not False:
            raise UsageError(f"{flag.spelling} is not supported: {REFUSED[flag.name]}")
        if flag.name in FRONTEND:
            spelling = _OUR_SPELLINGS.get(flag.name, flag.spelling)
            raise UsageError(f"{flag.spelling} belongs to the frontend; give `draftlane frontend` {spelling}")
        if flag.name in _GENERATION_ONLY and flag.value not in _GENERATION_ONLY[flag.name]:
            raise UsageError(
                f"{flag.spelling} {flag.value} is not supported: Draftlane serves generation; "
                "keep this model on `vllm serve`"
            )


def for_engine(flags: Flags) -> Flags:
    return flags.without(*API, *WORKER, *ALREADY_SO, *REFUSED)


def canonical(flags: Flags) -> tuple[str, ...]:
    """In one order and spelling, so that two workers that mean the same also say the same."""
    last = {flag.name: flag for flag in flags}
    return tuple(_spelt_out(last[name], flags) for name in sorted(last))


def settings(flags: Flags) -> tuple[str, ...]:
    """Likewise for comparing only: the keys of JSON are sorted, and a flag that sets nothing is left out."""
    words = []
    for name, flag in sorted({flag.name: flag for flag in flags}.items()):
        if flag.value in _SAME_AS_NONE and not flag.keys:
            continue
        if flag.keys or str(flag.value).lstrip().startswith("{"):
            words.append(f"--{name} {json.dumps(flags.mapping(name), sort_keys=True)}")
        else:
            words.append(" ".join([f"--{name}", *flag.values]))
    return tuple(words)


def _spelt_out(flag: Flag, flags: Flags) -> str:
    if isinstance(flag.value, bool):
        return f"--{flag.name}" if flag.value else f"--no-{flag.name}"
    if all_flags().specs[flag.name].type == "json":
        return f"--{flag.name}={json.dumps(flags.mapping(flag.name))}"
    return f"--{flag.name}={flag.value}"
