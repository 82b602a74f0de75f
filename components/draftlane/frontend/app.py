"""The ASGI application: routes, keys and errors."""

import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from draftlane.cluster.policy import PolicyStore
from draftlane.frontend.admin.console import show_console
from draftlane.frontend.admin.metrics import FleetMetrics
from draftlane.frontend.admin.policy import Admin
from draftlane.frontend.admin.status import status
from draftlane.frontend.api.dynamo.relay import Relay
from draftlane.frontend.api.dynamo.schemas import ROUTES
from draftlane.frontend.api.dynamo.upstream import Upstream
from draftlane.frontend.directory import Directory
from draftlane.frontend.dispatch import Dispatcher
from draftlane.frontend.http.auth import Access
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.exchange import ClientLeft, Exchange, Receive, Scope, Send
from draftlane.frontend.http.limits import Limits

log = logging.getLogger(__name__)

Route = Callable[[Exchange], Awaitable[None]]

_MODEL_PREFIX = "/v1/models/"


class Edge:
    def __init__(
        self,
        directory: Directory,
        dispatcher: Dispatcher,
        pipeline: Upstream,
        policies: PolicyStore,
        access: Access,
        limits: Limits,
    ) -> None:
        self._directory, self._pipeline, self._access = directory, pipeline, access
        self._started = int(time.time())
        self._dispatcher = dispatcher
        self._errors: Counter[int] = Counter()
        relay, admin = Relay(directory, dispatcher, pipeline, limits), Admin(directory, policies)
        self._gate = relay.gate
        self._routes: dict[str, dict[str, Route]] = {
            **{path: {"POST": relay.generate} for path in ROUTES},
            "/v1/models": {"GET": self._models},
            _MODEL_PREFIX: {"GET": self._model},
            "/health": {"GET": self._health},
            "/console": {"GET": show_console},
            "/metrics": {"GET": self._metrics},
            "/draftlane/status": {"GET": self._status},
            "/draftlane/policy": {"GET": admin.get_policy, "PATCH": admin.change_policy},
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await self._route(exchange)(exchange)
        except ApiError as error:
            await self._fail(exchange, error)
        except ClientLeft:
            pass
        except Exception:
            log.exception("%s %s failed", exchange.method, exchange.path)
            await self._fail(exchange, ApiError(500, "The frontend failed. Its log has the cause."))

    async def _fail(self, exchange: Exchange, error: ApiError) -> None:
        self._errors[error.status] += 1
        if (exchange.path, error.status) == ("/console", 401):
            # A browser cannot bring the key. The page, which holds no data, asks.
            await show_console(exchange, 401)
        else:
            await exchange.fail(error)

    def _route(self, exchange: Exchange) -> Route:
        if exchange.path != "/health":
            self._access.check_client(exchange.headers)
        methods = self._routes.get(
            _MODEL_PREFIX if exchange.path.startswith(_MODEL_PREFIX) else exchange.path
        )
        if methods is None:
            raise ApiError(404, f"There is no route {exchange.path}. There are: {', '.join(self._routes)}.")
        if exchange.method not in methods:
            exchange.set_header("allow", ", ".join(methods))
            raise ApiError(405, f"{exchange.path} takes {' or '.join(methods)}.")
        if exchange.method != "GET":
            self._access.check_origin(exchange.headers)
        if exchange.method == "PATCH":
            self._access.check_admin(exchange.headers)
        return methods[exchange.method]

    async def _health(self, exchange: Exchange) -> None:
        ready = self._directory.is_ready()
        await exchange.respond_json({"ready": ready}, 200 if ready else 503)

    async def _status(self, exchange: Exchange) -> None:
        await exchange.respond_json(status(self._directory, self._dispatcher.routed))

    async def _models(self, exchange: Exchange) -> None:
        await exchange.respond_json(
            {"object": "list", "data": list(map(self._card, self._directory.models()))}
        )

    async def _model(self, exchange: Exchange) -> None:
        await exchange.respond_json(self._card(exchange.path.removeprefix(_MODEL_PREFIX)))

    def _card(self, model: str) -> dict[str, Any]:
        longest = max(lane.context_length for lane in self._directory.lanes_of(model))
        return {
            "id": model,
            "object": "model",
            "created": self._started,
            "owned_by": "draftlane",
            "max_model_len": longest,
        }

    async def _metrics(self, exchange: Exchange) -> None:
        ours = FleetMetrics(self._directory, self._dispatcher.routed, self._gate.requests, self._errors)
        body = (await self._pipeline.get("/metrics") or b"").rstrip() + b"\n" + ours.render()
        await exchange.respond(body, content_type="text/plain; version=0.0.4; charset=utf-8")
