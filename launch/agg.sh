#!/usr/bin/env bash
# Serves one model without speculation: a frontend, a router and one worker.
#
# The default is Llama 3.1 8B on a GPU, and SmolLM2 360M on a CPU.
set -euo pipefail
# shellcheck source=launch/lib/launch.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/lib/launch.sh"

component worker draftlane worker MODEL --request-plane PLANE WORKER_FLAGS --speculate off DEVICE_FLAGS
component router draftlane router
component frontend draftlane frontend --http-host HOST --http-port PORT --request-plane PLANE FRONTEND_FLAGS
# In place of those three, where NATS or etcd is neither running nor installed:
component server draftlane serve MODEL --http-host HOST --http-port PORT FRONTEND_FLAGS WORKER_FLAGS --speculate off DEVICE_FLAGS

launch plain "$@"
