"""Dynamo's pipeline with no edge in front: the baseline for the edge's cost and for lane routing.

Usage: bare_pipeline.py PORT [NAMESPACE_PREFIX]
"""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from draftlane.cli import logs, stderr_filter


@asynccontextmanager
async def pipeline(port: str, *namespace_prefix: str) -> AsyncIterator[None]:
    from draftlane.cluster.dynamo.runtime import open_session
    from draftlane.cluster.settings import Servers
    from draftlane.cluster.tasks import background
    from draftlane.frontend.api.dynamo.pipeline import serve_pipeline

    with open_session(Servers.from_environment()) as session:
        async with background(serve_pipeline(session.runtime, int(port), *namespace_prefix)):
            yield


if __name__ == "__main__":
    from draftlane.cli.lifecycle import run_until_stopped

    logs.configure()
    stderr_filter.mute()
    run_until_stopped(pipeline(*sys.argv[1:]))
