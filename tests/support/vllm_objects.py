"""Builds the objects that a scheduler takes, whose shapes differ between vLLM's releases."""

from dataclasses import fields

CONV_STATE, SSM_STATE = (12, 3), (2, 2, 4)


def kv_cache_config(blocks, block_size, window=None, recurrent=False):
    """A group of one layer with full attention, and a group for each other kind that is asked for."""
    import torch
    from vllm.v1 import kv_cache_interface as kv

    shape = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.bfloat16}
    state = {"block_size": block_size, "shapes": (CONV_STATE, SSM_STATE), "dtypes": (torch.bfloat16,) * 2}
    groups = [_group("layers.0.full", shape)]
    if window:
        groups.append(_group("layers.1.sliding", shape, sliding_window=window))
    if recurrent:
        groups.append(_group("layers.2.recurrent", state))
    config = kv.KVCacheConfig(blocks, [], groups)
    config.hash_block_size, config.global_kv_cache_groups = block_size, tuple(groups)
    return config


def _group(layer, shape, **policy):
    from vllm.model_executor.layers.mamba import mamba_utils
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core import single_type_kv_cache_manager as managers

    kind = {"full": "FullAttention", "sliding": "SlidingWindow", "recurrent": "Mamba"}[layer.split(".")[-1]]
    if hasattr(kv, "KVCacheGroupSpec"):  # In 0.32 the spec holds the policy too.
        return kv.KVCacheGroupSpec([layer], getattr(kv, f"{kind}Spec")(**shape, **policy))
    manager = getattr(managers, f"{kind}Manager")
    spec = kv.MambaSpec(**shape) if kind == "Mamba" else kv.AttentionSpec(**shape)
    if kind == "Mamba" and hasattr(mamba_utils, "create_conv_temporal_state_spec"):  # From 0.36
        spec = mamba_utils.create_conv_temporal_state_spec(spec, {"x": 4, "b": 4, "c": 4}, dim_first=True)
    config = kv.KVCacheLayerConfig(kv.ManagerConfig(manager, manager.Params(**policy)), spec)
    return kv.KVCacheGroup.from_layers({layer: config})


def runner_output(names, sampled, **others):
    """A `ModelRunnerOutput`, with those of `others` that this release has."""
    from vllm.v1.outputs import ModelRunnerOutput

    others["req_id_to_index"] = {name: index for index, name in enumerate(names)}
    known = {field.name: others[field.name] for field in fields(ModelRunnerOutput) if field.name in others}
    return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, **known)


def with_stats():
    """The argument that makes a scheduler keep statistics."""
    import inspect

    from vllm.v1.core.sched.scheduler import Scheduler

    return {"log_stats" if "log_stats" in inspect.signature(Scheduler).parameters else "collect_stats": True}
