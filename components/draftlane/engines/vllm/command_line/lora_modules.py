"""Reads and writes vLLM's `--lora-modules`."""

import json

from draftlane.errors import UsageError
from draftlane.planning.adapters import Adapter
from draftlane.planning.flags import Flags, json_object

_KEYS = ("name", "path", "base_model_name", "is_3d_lora_weight")


def read_adapters(flags: Flags) -> tuple[Adapter, ...]:
    adapters = tuple(_adapter(word) for word in flags.words("lora-modules") if word not in ("", "None"))
    names = [adapter.name for adapter in adapters]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"--lora-modules names {name!r} twice; give each adapter its own name")
    if adapters and not flags.switch("enable-lora"):
        raise UsageError("--lora-modules needs an engine that is built for adapters; add --enable-lora")
    return adapters


def lora_module(adapter: Adapter) -> str:
    word = f"{adapter.name}={adapter.path}"
    if adapter.is_3d or "," in word or "=" in adapter.name:
        return json.dumps({"name": adapter.name, "path": adapter.path, "is_3d_lora_weight": adapter.is_3d})
    return word


def _adapter(word: str) -> Adapter:
    if word.lstrip().startswith("{"):
        fields = json_object("--lora-modules", word)
    else:
        name, _, path = word.partition("=")
        fields = {"name": name, "path": path}
    for key in fields:
        if key not in _KEYS:
            raise UsageError(f"--lora-modules has the unknown key {key!r}; use {', '.join(_KEYS)}")
    if not all(fields.get(key) and isinstance(fields[key], str) for key in ("name", "path")):
        raise UsageError(f"--lora-modules has {word!r}; give each adapter as NAME=PATH")
    return Adapter(fields["name"], fields["path"], bool(fields.get("is_3d_lora_weight")))
