"""Keeps a component registered in etcd, whatever becomes of its lease or its token.

Dynamo's runtime is tied to one of each for life. So all that a component does with the runtime is one
context, its registration, which is entered again on a new runtime. Weights stay loaded.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager

from draftlane.cluster.dynamo.runtime import Session
from draftlane.cluster.etcd import ETCD_SECONDS, Etcd
from draftlane.cluster.tasks import background
from draftlane.errors import root_cause

log = logging.getLogger(__name__)

Registration = Callable[[Session], AbstractAsyncContextManager[object]]

CHECK_SECONDS = 3
RETRY_SECONDS = 0.5
FAILURES = 3
OVERLAP_SECONDS = 2
"""A registration whose token has expired still serves, so it stays until the next one has been noticed."""


class LeaseKeeper:
    def __init__(self, etcd: Etcd, open_session: Callable[[], AbstractContextManager[Session]]) -> None:
        self._etcd, self._open_session = etcd, open_session

    @asynccontextmanager
    async def keep_registered(self, registration: Registration) -> AsyncIterator[None]:
        """A failure to join the first time is raised. Later ones are logged, and tried again."""
        joined = asyncio.Event()
        async with background(self._keep_joining(registration, joined)):
            await joined.wait()
            yield

    async def _keep_joining(self, registration: Registration, joined: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as sessions:
            while True:
                while not await self._etcd.answers():  # Dynamo would block the event loop to wait.
                    await asyncio.sleep(RETRY_SECONDS)
                over = asyncio.Event()
                sessions.create_task(self._run_session(registration, joined, over))
                await over.wait()

    async def _run_session(
        self, registration: Registration, joined: asyncio.Event, over: asyncio.Event
    ) -> None:
        lease = None
        try:
            with self._open_session() as session:
                lease = session.lease
                async with registration(session):
                    joined.set()
                    cause = await self._until_locked_out(session)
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

    async def _until_locked_out(self, session: Session) -> str:
        """Returns once etcd answers us and refuses the runtime."""
        failures = 0
        while True:
            try:
                await asyncio.wait_for(session.write_own_key(), ETCD_SECONDS)
            except Exception as error:
                failures = failures + 1 if await self._etcd.answers() else 0
                if failures == FAILURES:
                    return f"the lease or the token is no longer valid ({error!r})"
                await asyncio.sleep(RETRY_SECONDS)
            else:
                failures = 0
                await asyncio.sleep(CHECK_SECONDS)
