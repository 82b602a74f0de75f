"""Published pairs of a target and a drafter, from `recipes.toml`."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import PurePath

from draftlane.planning.hardware import Hardware
from draftlane.speculation.methods import Method


@dataclass(frozen=True)
class Recipe:
    method: Method
    depth: int
    source: str
    drafter: str | None = None
    speedup: Sequence[float] | None = None
    """The lowest and highest over the source's datasets. None where it gives no figure."""
    flags: Sequence[str] = ()
    """Those that the engine needs only with this drafter."""
    rocm_attention: str | None = None
    """The attention backend of both target and drafter."""
    rocm_options: Mapping[str, str] = field(default_factory=dict)

    @property
    def always_paid(self) -> bool:
        """It was not slower than plain decoding on any dataset."""
        return self.speedup is None or self.speedup[0] >= 1


@dataclass(frozen=True)
class Target:
    names: Sequence[str]
    source: str
    recipes: Sequence[Recipe]
    """The best first, by the lowest speed-up, since the workload is not known."""
    tensor_parallel: int = 1
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    flags: Sequence[str] = ()
    rocm_flags: Sequence[str] = ()
    rocm_env: Mapping[str, str] = field(default_factory=dict)
    lossy: Sequence[str] = ()
    runs_remote_code: bool = False
    ran_on_rocm: bool = False

    def recipe(self, method: Method, drafter: str | None) -> Recipe | None:
        for recipe in self.recipes:
            is_same = _is_named(drafter or "", recipe.drafter) if recipe.drafter else drafter is None
            if recipe.method is method and is_same:
                return recipe
        return None


@cache
def targets() -> tuple[Target, ...]:
    book = tomllib.loads(resources.files(__package__).joinpath("recipes.toml").read_text("utf-8"))
    found = []
    for entry in book["targets"]:
        recipes = []
        for recipe in entry["recipes"]:
            source = recipe.get("source", entry["source"])
            settled = {"method": Method(recipe["method"]), "source": book["sources"][source]}
            recipes.append(Recipe(**recipe | settled))
        recipes.sort(key=lambda recipe: list(recipe.speedup or ()), reverse=True)
        origin = {"source": book["sources"][entry["source"]], "ran_on_rocm": entry["source"] == "amd"}
        found.append(Target(**entry | origin | {"recipes": recipes}))
    return tuple(found)


def find(model: str) -> Target | None:
    return next((target for target in targets() if any(_is_named(model, n) for n in target.names)), None)


def default_env(hardware: Hardware, published: Target | None) -> dict[str, str]:
    """A recipe that was measured on AMD GPUs stays as it was, with AITER's kernels or without."""
    if not hardware.is_rocm:
        return {}
    if published and published.ran_on_rocm:
        return dict(published.rocm_env)
    return {"VLLM_ROCM_USE_AITER": "1"}


def _is_named(model: str, hub_name: str) -> bool:
    """Also a copy: a folder or a mirror's repository of the same name, or a snapshot in the hub's cache."""
    parts, hub_name = PurePath(model.lower()).parts, hub_name.lower()
    return parts[-1:] == (hub_name.split("/")[1],) or f"models--{hub_name.replace('/', '--')}" in parts
