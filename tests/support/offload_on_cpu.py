"""A stand-in for vLLM's copy between a GPU and the host, so that its `OffloadingConnector` runs on a CPU.

Only the copy is ours. The connector, its manager, its events and the disk tier are vLLM's.
"""

from unittest.mock import patch

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu import spec as in_memory
from vllm.v1.kv_offload.tiering import spec as tiered


class Copier(OffloadingWorker):
    def __init__(self, kv_caches, num_cpu_chunks, mmap_region, **_):
        self._region, self._finished, self._pairs = mmap_region, [], []
        for cache in kv_caches.tensors:
            page = cache.page_size_bytes
            if mmap_region is None:
                host = torch.empty(num_cpu_chunks, page, dtype=torch.int8)
            else:
                host = mmap_region.create_next_worker_view(page)
            self._pairs.append((cache.tensor.view(torch.int8).view(-1, page), host))

    def submit_store(self, job_id, source, destination):
        return self._copy(job_id, self._pairs, source, destination)

    def submit_load(self, job_id, source, destination):
        return self._copy(job_id, map(reversed, self._pairs), source, destination)

    def _copy(self, job_id, pairs, source, destination):
        read, written = (list(map(int, each.block_ids)) for each in (source, destination))
        for origin, target in pairs:
            target[written] = origin[read]
        self._finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """Every copy has ended by the time it is submitted."""

    def shutdown(self):
        self._pairs.clear()
        if self._region is not None:
            self._region.cleanup()


class MemorySpec(in_memory.CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        with patch.object(in_memory, "CPUOffloadingWorker", Copier):
            return self.create_worker(kv_caches)


class TieredSpec(tiered.TieringOffloadingSpec):
    def get_worker(self, kv_caches):
        with patch.object(tiered, "CPUOffloadingWorker", Copier):
            return self.create_worker(kv_caches)
