"""Every workaround for Dynamo 1.6, with the fault behind it. Review this list when Dynamo is upgraded.

cluster/dynamo/lease.py
    A runtime never recovers from a lost lease or an expired token, so a component opens a new session.
cluster/leases.py
    A runtime that was shut down keeps the threads of its etcd and NATS clients for good. So an eviction
    leaves the lease alone, and a worker that was alive after all needs no new runtime.
cluster/connection.py
    The runtime retries an absent server for minutes before it says so, so our own clients connect first.
cluster/dynamo/discovery.py and engines/dynamo/events.py
    The Python API neither reads a worker's model card nor relays its KV events, so we use etcd and NATS.
cluster/dynamo/parsers.py
    Some parsers have other names than in vLLM.
frontend/eviction.py
    A dead worker draws requests until its lease expires, so frontends evict it.
frontend/dynamo/pipeline.py
    Routed engines are built only for the HTTP service, so one runs on loopback.
`RequestOptions` in cluster/messages.py
    The token request has no place for some of vLLM's options, so they travel in an annotation. So does
    a grammar, because Dynamo migrates no stream that it knows to have one.
frontend/retry.py
    A migration can fail when a node takes a prefill worker with it, so the stream is resumed after a pause.
`OPEN_ENDED` in cluster/messages.py
    A migrated request looks like a new one, except that its `max_tokens` is lower. So each request has one.
worker/keep_alive.py
    The timeout that rescues the streams of a frozen worker also cuts those of a slow one.
worker/kv_handoff.py
    The KV hand-off must be a prefill worker's first message, which leaves no room for a keep-alive.
worker/dynamo/standby_prefill.py
    Requests fail while every listed prefill worker is dead, even where decode could serve alone.
worker/dynamo/protocol.py
    A stream also migrates after its last token (`has_ended`). A raised error is logged with what it quotes
    of the request (`refusal`). The context length is not enforced by default (`_max_tokens`).
worker/dynamo/membership.py
    The pipeline waits for a worker for as long as its model card is listed, so the card is removed first.
cli/lifecycle.py
    The runtime's threads hold up the interpreter's exit.
cli/logs.py and cli/stderr_filter.py
    Clients' mistakes are logged as errors, and every request is logged whatever the level.

The settings below are defaults: the operator's environment wins.
"""

SETTINGS = {
    # Its admin routes ask for no key.
    "DYN_DISABLE_FRONTEND_ADMIN_API": "1",
    # Renewed at half time, so it outlasts an outage of etcd of 150 s. Frontends evict the dead sooner.
    "ETCD_LEASE_TTL": "300",
    # Its wait for etcd blocks the event loop. We do the waiting.
    "ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS": "5",
}
