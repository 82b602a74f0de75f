#!/usr/bin/env bash
# Serves one model in two lanes, one speculating and one plain, and routes each request to the faster.
#
# Each worker gets half of this machine's GPUs or cores. --speculate, --depth and their like go only to
# the speculating one. The default model and drafter are those of agg_spec_decoding.sh.
set -euo pipefail
# shellcheck source=launch/lib/launch.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/lib/launch.sh"

component "speculating worker" draftlane worker MODEL --request-plane PLANE WORKER_FLAGS DEVICE_FLAGS
component "plain worker" draftlane worker MODEL --request-plane PLANE PLAIN_FLAGS --speculate off DEVICE_FLAGS
component router draftlane router
component frontend draftlane frontend --http-host HOST --http-port PORT --request-plane PLANE FRONTEND_FLAGS

launch lanes "$@"
