#!/usr/bin/env bash
# Serves one model with speculative decoding: a frontend, a router and one worker.
#
# The default is Llama 3.1 8B with EAGLE-3 on a GPU, and SmolLM2 360M with n-gram lookup on a CPU.
# For another --model the worker picks the drafter, unless --speculate names one.
set -euo pipefail
# shellcheck source=launch/lib/launch.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/lib/launch.sh"

component worker draftlane worker MODEL --request-plane PLANE WORKER_FLAGS DEVICE_FLAGS
component router draftlane router
component frontend draftlane frontend --http-host HOST --http-port PORT --request-plane PLANE FRONTEND_FLAGS
# In place of those three, where NATS or etcd is neither running nor installed:
component server draftlane serve MODEL --http-host HOST --http-port PORT FRONTEND_FLAGS WORKER_FLAGS DEVICE_FLAGS

launch speculating "$@"
