"""Lets plain `vllm serve` use the n-gram drafter: `--speculative-config '{"method": "draftlane"}'`.

vLLM calls `register` in every process. A method that is registered with vLLM can name only a speculator, and
ours also needs a scheduler, a worker and graph sizes. So the name is resolved with the engine's arguments.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from draftlane.speculation.methods import PLUGIN_METHOD, NgramConfig

_KEYS = ("method", "num_speculative_tokens")


def register() -> None:
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    def create_engine_config(asked: Any, *args: Any, **kwargs: Any) -> Any:
        if (asked.speculative_config or {}).get("method") != PLUGIN_METHOD:
            return create(asked, *args, **kwargs)
        _refuse(_obstacles(asked, is_hybrid=False))  # Only the model's config will tell.
        engine_args, governor = copy.copy(asked), _governor(asked.speculative_config)
        governor.configure(engine_args)
        vllm_config = create(engine_args, *args, **kwargs)
        _refuse(_obstacles(asked, vllm_config.model_config.is_hybrid))
        governor.adjust(vllm_config)
        return vllm_config

    EngineArgs.create_engine_config = create_engine_config


def _governor(config: dict[str, Any]) -> Any:
    from draftlane.engines.vllm.driver.governor_client import GovernorClient
    from draftlane.engines.vllm.plan.sizing import NGRAM_DEFAULTS
    from draftlane.speculation.depth import DepthPolicy

    ceiling = config.get("num_speculative_tokens", NGRAM_DEFAULTS.max_depth)
    if type(ceiling) is not int or ceiling < 1:
        raise ValueError(f"num_speculative_tokens is {ceiling!r}; give a whole number from 1 up")
    speculation = replace(NGRAM_DEFAULTS, max_depth=ceiling, ngram=NgramConfig(max_depth=ceiling))
    return GovernorClient(speculation, DepthPolicy(), directory=None)


def _obstacles(engine_args: Any, is_hybrid: bool) -> Iterator[str]:
    from draftlane.engines.vllm.plan.checks.ngram import engine_obstacles

    yield from (f'the key "{key}"' for key in engine_args.speculative_config if key not in _KEYS)
    yield from engine_obstacles(lambda name: getattr(engine_args, name.replace("-", "_")), is_hybrid)
    if engine_args.scheduler_cls is not None:
        yield "--scheduler-cls"


def _refuse(obstacles: Iterable[str]) -> None:
    if found := " or ".join(obstacles):
        raise ValueError(
            f'The speculative method "{PLUGIN_METHOD}" cannot run with {found}; use another method'
        )
