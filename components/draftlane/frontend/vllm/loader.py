"""Keeps vLLM's serving code loaded for each lane that has workers."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from draftlane.cluster.messages import Lane
from draftlane.errors import DraftlaneError
from draftlane.frontend.dynamo.card import ModelCard
from draftlane.frontend.vllm.serving import Serving, ServingSettings

log = logging.getLogger(__name__)

RETRY_SECONDS = 30
UNLOAD_SECONDS = 600
"""A server outlives its last lane by this long, so that restarted workers need not wait for it."""


class ServingLoader:
    def __init__(self, is_embedded: bool) -> None:
        """`is_embedded`: the only worker is in this process, so a server that cannot load is fatal."""
        self._is_embedded = is_embedded
        self._loader = ThreadPoolExecutor(1, "load-model")
        self._loads: dict[ServingSettings, asyncio.Future[None]] = {}
        self._loaded: dict[ServingSettings, Serving] = {}
        self._expiry: dict[ServingSettings, float] = {}
        self.by_lane: dict[str, Serving] = {}
        """By address, of the lanes that can serve now."""

    def update(self, lanes: Iterable[Lane], cards: Mapping[str, ModelCard]) -> None:
        now = time.monotonic()
        for settings in [each for each, expiry in self._expiry.items() if expiry < now]:
            if self._loads[settings].done():
                del self._loads[settings], self._expiry[settings]
                self._loaded.pop(settings, None)
        by_lane = {}
        for lane in (lane for lane in lanes if lane.address in cards):
            settings = ServingSettings.of(lane, cards[lane.address])
            if settings not in self._loads:
                loop = asyncio.get_running_loop()
                self._loads[settings] = loop.run_in_executor(self._loader, self._load, settings)
                self._expiry[settings] = now + RETRY_SECONDS
            if settings in self._loaded:
                by_lane[lane.address] = self._loaded[settings]
                self._expiry[settings] = now + UNLOAD_SECONDS
            elif self._loads[settings].done():
                self._loads[settings].result()
            else:
                self._expiry[settings] = now + RETRY_SECONDS
                if lane.address in self.by_lane:  # One of its workers has other flags.
                    by_lane[lane.address] = self.by_lane[lane.address]
        self.by_lane = by_lane

    def _load(self, settings: ServingSettings) -> None:
        loaded = self._loaded.copy()
        shared = (server.renderer for other, server in loaded.items() if settings.shares_renderer_with(other))
        try:
            self._loaded[settings] = Serving(settings, next(shared, None))
        except Exception as error:
            log.debug("vLLM's traceback", exc_info=True)
            problem = (
                f"vLLM's API server cannot serve {settings.model}: {str(error).rstrip('.')}. "
                "Correct the worker's flags."
            )
            if self._is_embedded:
                raise DraftlaneError(problem) from None
            log.error("%s", problem)
