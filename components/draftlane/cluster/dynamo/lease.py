"""Keeps a component registered in etcd, whatever becomes of its lease or its token.

Dynamo's runtime is tied to one of each for life. So all that a component does with the runtime is one
context, its presence, which is entered again on a new runtime. Weights stay loaded.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager

from dynamo.runtime import DistributedRuntime

from draftlane.cluster.etcd import ETCD_SECONDS, Etcd
from draftlane.cluster.tasks import background
from draftlane.errors import root_cause

log = logging.getLogger(__name__)

Registration = Callable[[DistributedRuntime], AbstractAsyncContextManager[object]]

CHECK_SECONDS = 3
RETRY_SECONDS = 0.5
FAILURES = 3
OVERLAP_SECONDS = 2
"""A presence whose token has expired still serves, so it stays until the next one has been noticed."""

_OWN_KEY = "draftlane.cluster.lease"


def lease_of(runtime: DistributedRuntime) -> int:
    """It is also the runtime's instance id, in every namespace."""
    return runtime.endpoint(_OWN_KEY).connection_id()


class LeaseKeeper:
    def __init__(
        self, etcd: Etcd, new_runtime: Callable[[], AbstractContextManager[DistributedRuntime]]
    ) -> None:
        self._etcd, self._new_runtime = etcd, new_runtime

    @asynccontextmanager
    async def keep_registered(self, presence: Registration) -> AsyncIterator[None]:
        """A failure to join the first time is raised. Later ones are logged, and tried again."""
        joined = asyncio.Event()
        async with background(self._keep_joining(presence, joined)):
            await joined.wait()
            yield

    async def _keep_joining(self, presence: Registration, joined: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as terms:
            while True:
                while not await self._etcd.answers():  # Dynamo would block the event loop to wait.
                    await asyncio.sleep(RETRY_SECONDS)
                over = asyncio.Event()
                terms.create_task(self._term(presence, joined, over))
                await over.wait()

    async def _term(self, presence: Registration, joined: asyncio.Event, over: asyncio.Event) -> None:
        lease = None
        try:
            with self._new_runtime() as runtime:
                lease = lease_of(runtime)
                async with presence(runtime):
                    joined.set()
                    cause = await self._until_locked_out(runtime)
                    log.warning("Registering in etcd again: %s", cause)
                    over.set()
                    await asyncio.sleep(OVERLAP_SECONDS)
        except Exception as error:
            if not joined.is_set():
                raise
            if not over.is_set():
                log.warning("Registering in etcd again: %s", root_cause(error))
                await asyncio.sleep(RETRY_SECONDS)
                over.set()
        finally:
            if lease is not None:
                await self._etcd.revoke(lease)

    async def _until_locked_out(self, runtime: DistributedRuntime) -> str:
        """Returns once etcd answers us and refuses the runtime. Each use also renews a simple token."""
        own_key, failures = runtime.endpoint(_OWN_KEY), 0
        while True:
            try:
                await asyncio.wait_for(own_key.register_endpoint_instance(), ETCD_SECONDS)
            except Exception as error:
                failures = failures + 1 if await self._etcd.answers() else 0
                if failures == FAILURES:
                    return f"the lease or the token is no longer valid ({error!r})"
                await asyncio.sleep(RETRY_SECONDS)
            else:
                failures = 0
                await asyncio.sleep(CHECK_SECONDS)
