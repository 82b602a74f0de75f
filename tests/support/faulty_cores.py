"""Values for `--scheduler-cls` and `--worker-cls` that end an engine as it starts."""

import os
import signal
import threading

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.cpu_worker import CPUWorker

CAUSE = "a fault that the test has planted"


def _fail(*_):
    raise ValueError(CAUSE)


class RefusesItsConfig(Scheduler):
    """The core resolves its config again after the handshake, when vLLM no longer watches it."""

    def __init__(self, vllm_config, *arguments, **keywords):
        super().__init__(vllm_config, *arguments, **keywords)
        type(vllm_config).__post_init__ = self.resolve

    resolve = _fail


class Lingers(RefusesItsConfig):
    """A thread keeps the core from exiting."""

    def resolve(self):
        threading.Thread(target=threading.Event().wait).start()
        _fail()


class IsKilled(RefusesItsConfig):
    def resolve(self):
        os.kill(os.getpid(), signal.SIGKILL)


class FailsItsFirstStep(Scheduler):
    schedule = _fail


class FailsToLoad(CPUWorker):
    load_model = _fail
