"""Keeps a component registered in etcd, whatever becomes of its lease or its token.

Dynamo's runtime is tied to one of each for life. So all that a component does with the runtime is one
context, its registration, which is entered again in a new session. Weights stay loaded.

Each session leaves threads behind, so one is replaced only if etcd refuses it, and never for a timeout.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager

from draftlane.cluster.dynamo.runtime import Session
from draftlane.cluster.etcd import ETCD_SECONDS, RETRY_SECONDS
from draftlane.cluster.leases import Leases
from draftlane.cluster.tasks import background
from draftlane.errors import DraftlaneError, root_cause

log = logging.getLogger(__name__)

Registration = Callable[[Session], AbstractAsyncContextManager[object]]

CHECK_SECONDS = 3
MAX_REFUSALS = 3
MAX_BACKOFF_SECONDS = 60
OVERLAP_SECONDS = 2
"""A session that etcd refuses still serves, so it stays until the next one has been noticed."""


class LeaseKeeper:
    def __init__(self, leases: Leases, open_session: Callable[[], AbstractContextManager[Session]]) -> None:
        self._leases, self._open_session = leases, open_session
        self._sessions_registered = 0
        self._registered = asyncio.Condition()
        self._etcd_problem: str | None = None

    @asynccontextmanager
    async def keep_registered(self, registration: Registration) -> AsyncIterator[None]:
        """A failure to register the first time is raised. Later ones are logged, and tried again."""
        async with background(self._run_sessions(registration)):
            await self._until_registered(1)
            yield

    async def _run_sessions(self, registration: Registration) -> None:
        backoff = RETRY_SECONDS
        async with asyncio.TaskGroup() as sessions:
            while True:
                while not await self._etcd_takes_writes():  # Dynamo would block the event loop to wait.
                    await asyncio.sleep(RETRY_SECONDS)
                before, needs_successor = self._sessions_registered, asyncio.Event()
                sessions.create_task(self._run_session(registration, needs_successor))
                await needs_successor.wait()
                if self._sessions_registered > before:
                    backoff = RETRY_SECONDS
                else:
                    await asyncio.sleep(backoff)
                    backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)

    async def _run_session(self, registration: Registration, needs_successor: asyncio.Event) -> None:
        lease = None
        try:
            with self._open_session() as session:
                lease = session.lease
                async with background(self._leases.undo_evictions(lease)), registration(session):
                    async with self._registered:
                        number = self._sessions_registered = self._sessions_registered + 1
                        self._registered.notify_all()
                    cause = await self._until_locked_out(session)
                    log.warning("Registering in etcd again: %s", cause)
                    needs_successor.set()
                    await self._until_registered(number + 1)
                    await asyncio.sleep(OVERLAP_SECONDS)
        except Exception as error:
            if not self._sessions_registered:
                raise
            if not needs_successor.is_set():
                log.warning("Registering in etcd again: %s", root_cause(error))
                needs_successor.set()
        finally:
            if lease is not None:
                await self._leases.revoke(lease)

    async def _until_registered(self, sessions: int) -> None:
        async with self._registered:
            await self._registered.wait_for(lambda: self._sessions_registered >= sessions)

    async def _until_locked_out(self, session: Session) -> str:
        """Returns the cause once etcd takes our own writes, but no longer the session's."""
        refusals = 0
        while True:
            try:
                async with asyncio.timeout(ETCD_SECONDS):
                    await session.write_own_key()
            except Exception as error:
                if not await self._etcd_takes_writes():
                    refusals = 0
                elif await self._has_lost(session.lease):
                    return "the lease is gone"
                elif not isinstance(error, TimeoutError):
                    refusals += 1  # Dynamo's error does not give the cause.
                    if refusals == MAX_REFUSALS:
                        return "etcd refuses Dynamo's writes, as when its token has expired"
                await asyncio.sleep(RETRY_SECONDS)
            else:
                refusals = 0
                self._note_etcd_problem(None)
                await asyncio.sleep(CHECK_SECONDS)

    async def _has_lost(self, lease: int) -> bool:
        try:
            return not await self._leases.is_alive(lease)
        except DraftlaneError:
            return False

    async def _etcd_takes_writes(self) -> bool:
        try:
            await self._leases.check_writable()
        except DraftlaneError as error:
            self._note_etcd_problem(str(error))
            return False
        self._note_etcd_problem(None)
        return True

    def _note_etcd_problem(self, problem: str | None) -> None:
        if problem == self._etcd_problem:
            return
        self._etcd_problem = problem
        if problem is None:
            log.info("etcd is back")
        else:
            log.warning("Carrying on with what is already known. %s", problem)
