"""A cluster on its own NATS and etcd for benchmarks, built as the tests build theirs."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from tests.support.processes import SMALL_MODEL, Cluster, Process, free_port, http, wait_for
from tests.support.traffic import Traffic

__all__ = ["SMALL_MODEL", "Traffic", "bare_pipeline", "cluster", "http"]


@contextmanager
def cluster() -> Iterator[Cluster]:
    with redirect_stdout(io.StringIO()), Cluster() as running:  # Its processes print their logs on leaving.
        yield running


def bare_pipeline(running: Cluster, *namespace_prefix: str) -> tuple[Process, str]:
    """The process and its URL, once it lists a model."""
    port = free_port()
    script = Path(__file__).with_name("bare_pipeline.py")
    process = running.enter_context(Process(sys.executable, script, port, *namespace_prefix, env=running.env))
    url = f"http://127.0.0.1:{port}"

    def lists_a_model() -> bool:
        process.assert_alive()
        try:
            return b'"id"' in http("GET", f"{url}/v1/models")[2]
        except OSError:
            return False

    wait_for(lists_a_model, "the bare pipeline")
    return process, url
