"""vLLM's real worker-side MoRI-IO connector, as Model Runner V2 drives it, over a scripted transport."""

import inspect
import mmap
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

POLLS_TO_ARRIVE = 20


class Read:
    """MoRI's status of one layer's read. It ends as `outcome` says. Time passes as any read is polled."""

    def __init__(self, outcome, transport):
        self.outcome, self.transport, self.due = outcome, transport, transport.polls + POLLS_TO_ARRIVE

    @property
    def has_ended(self):
        return self.outcome != "hangs" and self.transport.polls >= self.due

    def Succeeded(self):
        self.transport.polls += 1
        return self.has_ended and self.outcome == "arrives"

    def Failed(self):
        return self.has_ended and self.outcome == "fails"

    def Message(self):
        return self.outcome

    Code = Message


class Transport:
    """Stands for MoRI's `IOEngine` and its sessions."""

    def __init__(self):
        self.outcomes, self.reads, self.polls = [], [], 0

    def batch_read(self, *_):
        self.reads.append(Read(self.outcomes.pop(0) if self.outcomes else "arrives", self))
        return self.reads[-1]

    def engine(self, *_):
        engine = MagicMock(create_session=lambda *_: self)
        engine.get_engine_desc().pack.return_value = b"engine"
        engine.register_torch_tensor().pack.return_value = b"memory"
        return engine


@contextmanager
def scripted_mori():
    """One rank, no `mori` package, and listeners on the loopback interface alone."""
    from vllm.distributed.kv_transfer.kv_connector.v1.moriio import (
        moriio_common,
        moriio_connector,
        moriio_engine,
    )

    transport, rank = Transport(), SimpleNamespace(rank=0, local_rank=0, cpu_group=None)
    library = "BackendType EngineDesc IOEngineConfig MemoryDesc PollCqMode RdmaBackendConfig"
    stand_ins = {name: MagicMock() for name in library.split()} | {
        "MoRIIO_enabled": True,
        "IOEngine": transport.engine,
        "get_world_group": lambda: rank,
        "get_tp_group": lambda: rank,
        "get_tensor_model_parallel_rank": lambda: 0,
        "get_tensor_model_parallel_world_size": lambda: 1,
        "get_attn_backend": lambda *_, **__: SimpleNamespace(get_name=lambda: "TRITON_ATTN"),
        "get_current_attn_backends": lambda _: [SimpleNamespace(get_name=lambda: "TRITON_ATTN")],
        "make_zmq_path": lambda scheme, host, port: f"{scheme}://127.0.0.1:{port}",
    }
    with ExitStack() as stack:
        for module in (moriio_common, moriio_connector, moriio_engine):
            stack.enter_context(patch.multiple(module, create=True, **stand_ins))
        wrapper = moriio_engine.MoRIIOWrapper
        stack.enter_context(patch.multiple(wrapper, async_wait_reqid=MagicMock(), send_notify=MagicMock()))
        stack.enter_context(patch("torch.distributed.all_reduce"))  # One rank's vote is the result.
        stack.enter_context(patch("torch.cuda.current_stream"))
        yield transport


def start_rank(config, kv_cache_config):
    """The runner's handle on the connector that `config` names. It listens until the process ends."""
    import torch
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
    from vllm.v1.worker.gpu import kv_connector

    blocks, size = kv_cache_config.num_blocks, config.cache_config.block_size
    caches = {}
    for group in kv_cache_config.kv_cache_groups:
        [layer] = group.layer_names
        if layer.endswith("recurrent"):
            caches[layer] = torch.zeros(blocks, 1, 1, 128, dtype=torch.int8)
        else:  # MoRI registers whole pages.
            pages = mmap.mmap(-1, blocks * size * 4)
            caches[layer] = torch.frombuffer(pages, dtype=torch.bfloat16).view(blocks, 1, size, 2)
    connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv_cache_config)
    offered = {"kv_cache_config": kv_cache_config, "kv_caches_dict": caches, "output_copy_stream": None}
    taken = inspect.signature(kv_connector.ActiveKVConnector).parameters
    with patch.object(kv_connector, "get_kv_transfer_group", return_value=connector):
        rank = kv_connector.ActiveKVConnector(
            config, **{name: offered[name] for name in offered.keys() & taken}
        )
    rank._polls = False  # The results would reach the same output by way of another thread.
    return rank
