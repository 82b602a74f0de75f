"""The command lines and requests that both versions are given. After a change here, record again."""

from tests.release import DATA
from tests.support.api import CHAT, COMPLETIONS, say, user

COMMANDS = "serve frontend router worker status policy check verify tune train report"

SIMULATED = {
    "plain": ("--speculate", "off"),
    "ngram": ("--speculate", "ngram"),
    "eagle3": ("--speculate", "eagle3:org/drafter", "--max-model-len", 4096),
    "revision": ("--speculative-config", '{"method": "dflash", "model": "org/drafter", "revision": "v2"}'),
    "parsers": ("--speculate", "suffix", "--tool-call-parser", "llama3_json", "--reasoning-parser", "qwen3"),
    "template": ("--speculate", "mtp", "--chat-template", DATA / "template.jinja"),
    "decode": ("--speculate", "eagle3:org/drafter", "--role", "decode", "--kv-cache-dtype", "fp8"),
    "decode-ngram": ("--speculate", "ngram", "--role", "decode"),
}
"""Each is served under its own key."""

VLLM = (
    *("--served-model-name", "m", "--dtype", "float32", "--speculate", "ngram", "--depth", "4"),
    *("--tool-call-parser", "hermes", "--override-generation-config", '{"temperature": 0}'),
    *("--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}'),
    *("--kv-cache-memory-bytes", "500M"),
)

_LLAMA = {
    "model": "meta-llama/Llama-3.1-8B-Instruct",
    "tool_call_parser": "llama3_json",
    "method": "eagle3",
    "drafter": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
}
_OSS = {"model": "openai/gpt-oss-120b", "method": "ngram"}
_SPLIT = {
    **{"engine": "vllm 0.32.0", "revision": None, "dtype": "bfloat16", "quantization": None},
    **{"kv_cache_dtype": "bfloat16", "attention_backend": "TRITON_ATTN"},
    **{"hybrid_cache": True, "tensor_parallel": 1},
}
_ON_ROCM = {"hardware": "mi300x", "kv": _SPLIT, "options": {"attention_backend": "TRITON_ATTN"}}
ON_GPUS = {
    "llama": _LLAMA,
    "llama-split": _LLAMA | _ON_ROCM,
    "short-drafter": {"model": "acme/target", "method": "draft", "drafter": "acme/small", "context": 99_993},
    "hybrid": {"model": "acme/hybrid", "method": "mtp", "block_size": 528},
    "hybrid-split": {"model": "acme/hybrid", "method": "mtp", "block_size": 800, "kv": _SPLIT},
    "oss": _OSS,
    "oss-split": _OSS | {"kv": _SPLIT},
    "mtp-split": {"model": "moonshotai/Kimi-K2.6", "method": "mtp"} | _ON_ROCM,
}
"""What the release's engine reported on a GPU, with the whole context of `GPU_CONTEXT` tokens."""
GPU_CONTEXT = 131_072

POLICY = ("ngram", "--depth", 3, "--max-depth", 5, "--weight", "40%")

TRAINING = (
    *("--prompts", DATA / "prompts.jsonl", "--chat-template", DATA / "template.jinja", "--max-tokens", 16),
    *("--dtype", "float32", "--max-model-len", 512, "--hardware", "cpu", "--json"),
)

_TEXT = say("One two three four five six.")
_CHAT = {"messages": user(_TEXT)}
_REPORT = {"speculation": {"report": True, "enabled": True, "lane": "ngram"}}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_TOOL = {"name": "f", "parameters": {"type": "object"}}
_CALL = say('{"name": "f", "parameters": {}}')
_NO_EFFECT = {"store": False, "service_tier": "auto", "prompt_cache_key": "k"}
_SAMPLING = {
    **{"model": "plain", "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1},
    **{"max_tokens": 4, "min_tokens": 1, "presence_penalty": 1, "frequency_penalty": 1},
    **{"repetition_penalty": 1.1, "logit_bias": {"5": 1}, "bad_words": ["x"], "allowed_token_ids": [5, 6]},
    **{"stop_token_ids": [7], "include_stop_str_in_output": True, "ignore_eos": False, "cache_salt": "s"},
    **{"skip_special_tokens": False, "return_tokens_as_token_ids": True, "echo": False, "best_of": 1},
    **{"use_beam_search": False, "length_penalty": 1, "user": "u", "metadata": {}},
}

REQUESTS = {
    "chat": (CHAT, _CHAT | _REPORT),
    "chat stream": (CHAT, _CHAT | _REPORT | _STREAM),
    "chat logprobs": (CHAT, _CHAT | {"n": 2, "logprobs": True, "top_logprobs": 1, "stop": ["four"]}),
    "chat sampling": (CHAT, _CHAT | _SAMPLING | _NO_EFFECT),
    "chat template": (
        CHAT,
        _CHAT
        | {"max_completion_tokens": 4, "chat_template_kwargs": {"a": 1}, "reasoning_effort": "low"}
        | {"add_generation_prompt": True, "continue_final_message": False, "modalities": ["text"]},
    ),
    "chat format": (CHAT, _CHAT | {"response_format": {"type": "json_object"}}),
    "chat structured": (CHAT, _CHAT | {"structured_outputs": {"regex": ".*"}}),
    "chat guided": (CHAT, _CHAT | {"guided_choice": ["a"]}),
    "chat tool": (
        CHAT,
        {"model": "parsers", "messages": user(_CALL), "tools": [{"type": "function", "function": _TOOL}]}
        | {"tool_choice": "auto", "parallel_tool_calls": True},
    ),
    "chat too long": (CHAT, _CHAT | {"max_tokens": 100_000}),
    "chat unknown model": (CHAT, _CHAT | {"model": "other"}),
    "chat unknown field": (CHAT, _CHAT | {"temprature": 1}),
    "completion": (COMPLETIONS, {"prompt": _TEXT, "logprobs": 1, "suffix": ""} | _REPORT),
    "completion stream": (COMPLETIONS, {"prompt": [5, 6, 7]} | _STREAM | _SAMPLING),
    "response": ("/v1/responses", {"input": _TEXT, "instructions": "Hi", "max_output_tokens": 32}),
    "response stream": ("/v1/responses", {"input": _TEXT, "stream": True, "truncation": "disabled"}),
    "message": ("/v1/messages", _CHAT | {"max_tokens": 32, "system": "Hi", "stop_sequences": ["four"]}),
    "message stream": ("/v1/messages", _CHAT | {"max_tokens": 32, "stream": True, "top_k": 5}),
    "message unknown model": ("/v1/messages", _CHAT | {"max_tokens": 32, "model": "other"}),
    "token count": ("/v1/messages/count_tokens", _CHAT),
}
"""For the model `ngram`, unless they name another."""

PAGES = ("/v1/models", "/v1/models/ngram", "/health", "/draftlane/status", "/draftlane/policy")
