"""The ASGI application: routes, keys and errors."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from draftlane.cluster.policy import PolicyStore
from draftlane.frontend.admin.console import CONSOLE_ALIASES, redirect_to_console, show_console
from draftlane.frontend.admin.metrics import FleetMetrics
from draftlane.frontend.admin.policy import PolicyRoutes
from draftlane.frontend.admin.status import since_of, status, team_status
from draftlane.frontend.admin.totals import add_metrics, add_routed, encode_routed, seen_by
from draftlane.frontend.admin.usage import UsageMetrics
from draftlane.frontend.dispatch import Dispatcher, RouteCounts
from draftlane.frontend.http.access_log import log_request
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.exchange import ClientLeft, Exchange, Receive, Scope, Send
from draftlane.frontend.http.heap import HeapTrimmer
from draftlane.frontend.http.limiter import ConcurrencyLimiter
from draftlane.frontend.http.reloader import Reloader
from draftlane.frontend.peers import Peers
from draftlane.frontend.teams.admission import Admission
from draftlane.frontend.teams.team import Team
from draftlane.frontend.watcher import ClusterWatcher

if TYPE_CHECKING:
    from draftlane.frontend.inference import Inference
    from draftlane.frontend.vllm.tracing import RequestTrace

log = logging.getLogger(__name__)

Route = Callable[[Exchange], Awaitable[None]]

_MODEL_PREFIX = "/v1/models/"
_PROBES = ("/health", "/live", "/ready")
_POLLED = (*_PROBES, "/metrics", "/draftlane/status", "/draftlane/policy")


def _route_path(exchange: Exchange) -> str:
    return _MODEL_PREFIX if exchange.path.startswith(_MODEL_PREFIX) else exchange.path


class App:
    def __init__(
        self,
        inference: "Inference",
        watcher: ClusterWatcher,
        dispatcher: Dispatcher,
        admission: Admission,
        limiter: ConcurrencyLimiter,
        policies: PolicyStore,
        reloader: Reloader,
        peers: Peers,
    ) -> None:
        self._inference, self._watcher, self._dispatcher = inference, watcher, dispatcher
        self._admission, self._limiter, self._reloader, self._peers = admission, limiter, reloader, peers
        self._started = int(time.time())
        self._heap = HeapTrimmer()
        self._usage = UsageMetrics()
        self.start_trace: Callable[[Exchange], RequestTrace] | None = None
        policy = PolicyRoutes(watcher, policies)
        self._routes: dict[str, dict[str, Route]] = {
            **{path: {"POST": self._generate} for path in inference.paths},
            "/v1/models": {"GET": self._models},
            _MODEL_PREFIX: {"GET": self._model},
            "/health": {"GET": self._health, "HEAD": self._health},
            "/ready": {"GET": self._health, "HEAD": self._health},
            "/live": {"GET": self._live, "HEAD": self._live},
            "/console": {"GET": show_console},
            **{path: {"GET": redirect_to_console} for path in CONSOLE_ALIASES},
            "/metrics": {"GET": self._metrics},
            "/draftlane/status": {"GET": self._status},
            "/draftlane/policy": {"GET": policy.get, "PATCH": policy.patch},
            "/draftlane/plan": {"POST": watcher.planner.answer},
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await self._route(exchange)(exchange)
        except ApiError as error:
            traceback.clear_frames(error.__traceback__)  # They form a cycle, which would keep the body.
            await self._fail(exchange, error)
        except ClientLeft:
            pass
        except Exception:
            log.exception("%s %s failed", exchange.method, exchange.path)
            await self._fail(exchange, ApiError(500, "The frontend failed. Its log has the cause."))
        finally:
            self._record(exchange)

    def _record(self, exchange: Exchange) -> None:
        """Probes, scrapes and the console's polls would drown the rest."""
        path = _route_path(exchange)
        is_poll = path in _POLLED and exchange.method != "PATCH" and exchange.status in (200, 503)
        if exchange.record.spans:
            exchange.record.spans.end()
        log_request(exchange, logging.DEBUG if is_poll else logging.INFO)
        if not is_poll:
            self._usage.observe(exchange, path if path in self._routes else None)

    async def _fail(self, exchange: Exchange, error: ApiError) -> None:
        team = exchange.record.caller.team.name
        self._usage.count_error(error, team)
        if error.status == 429:
            self._admission.ledger.own[team].refused += 1
        if (exchange.path, error.status) == ("/console", 401):
            # A browser cannot bring the key. The page, which holds no data, asks.
            await show_console(exchange, 401)
        else:
            await exchange.fail(error)

    def _route(self, exchange: Exchange) -> Route:
        access = self._reloader.access
        if exchange.path == "/metrics":
            exchange.record.caller = access.check_metrics(exchange.headers)
        elif exchange.path not in (*_PROBES, *CONSOLE_ALIASES):
            exchange.record.caller = access.check_client(exchange.headers)
        methods = self._routes.get(_route_path(exchange))
        if methods is None:
            raise ApiError(404, f"There is no route {exchange.path}. There are: {', '.join(self._routes)}.")
        if exchange.method not in methods:
            exchange.set_header("allow", ", ".join(methods))
            raise ApiError(405, f"{exchange.path} takes {' or '.join(methods)}.")
        if exchange.method not in ("GET", "HEAD"):
            access.check_origin(exchange.headers)
        if exchange.method == "PATCH":
            access.check_admin(exchange.headers)
        return methods[exchange.method]

    async def _generate(self, exchange: Exchange) -> None:
        if self.start_trace:
            exchange.record.spans = self.start_trace(exchange)
        team = exchange.record.caller.team
        with self._admission.in_flight(team), self._limiter.acquire(team) as slot:
            try:
                await self._inference.handle(exchange, slot)
            finally:
                self._heap.on_request_end(slot.held)

    def is_ready(self) -> bool:
        return self._watcher.is_ready() and self._peers.are_ready()

    async def _health(self, exchange: Exchange) -> None:
        ready = self.is_ready()
        await exchange.respond_json({"ready": ready}, 200 if ready else 503)

    async def _live(self, exchange: Exchange) -> None:
        await exchange.respond_json({"live": True})

    async def _status(self, exchange: Exchange) -> None:
        fleet = status(self._watcher, await self._routed(), since_of(exchange.query))
        own = exchange.record.key_name
        teams = [team_status(*each) for each in self._admission.usage().items() if own in (None, each[0])]
        alerts = [*fleet.alerts, *filter(None, self._problems().values())]
        sharing = self._reloader.access.sharing
        await exchange.respond_json(replace(fleet, teams=teams, alerts=alerts, share_memory=sharing))

    def _problems(self) -> dict[str, str]:
        recorder = self._inference.recorder
        return self._reloader.problems | ({"recording": recorder.problem} if recorder else {})

    async def _models(self, exchange: Exchange) -> None:
        team = exchange.record.caller.team
        cards = [self._model_card(model, team) for model in self._watcher.registry.model_names(team)]
        await exchange.respond_json({"object": "list", "data": cards})

    async def _model(self, exchange: Exchange) -> None:
        model = exchange.path.removeprefix(_MODEL_PREFIX)
        await exchange.respond_json(self._model_card(model, exchange.record.caller.team))

    def _model_card(self, model: str, team: Team) -> dict[str, Any]:
        lanes = self._watcher.registry.lanes_of(model, team)
        return {
            "id": model,
            "object": "model",
            "created": self._started,
            "owned_by": "draftlane",
            "max_model_len": max(lane.context_length for lane in lanes),
            "parent": lanes[0].model if lanes[0].adapter(model) else None,
        }

    async def _metrics(self, exchange: Exchange) -> None:
        metrics = seen_by(exchange.record.caller.team.name, await self.metrics())
        await exchange.respond(metrics, content_type="text/plain; version=0.0.4; charset=utf-8")

    async def metrics(self) -> bytes:
        counted = add_metrics(await self._own_metrics(), await self._peers.ask_others("metrics"))
        fleet = FleetMetrics(
            self._watcher,
            await self._routed(),
            self._limiter.in_flight,
            self.is_ready(),
            self._admission.usage(),
            self._problems(),
        )
        return counted + fleet.render()

    async def answer_peers(self) -> None:
        await self._peers.serve(
            {"metrics": self._own_metrics, "routed": self._own_routed}, self._watcher.is_ready
        )

    async def _routed(self) -> RouteCounts:
        return add_routed(self._dispatcher.routed, await self._peers.ask_others("routed"))

    async def _own_routed(self) -> bytes:
        return encode_routed(self._dispatcher.routed)

    async def _own_metrics(self) -> bytes:
        return (await self._inference.metrics()).rstrip() + b"\n" + self._usage.render()
