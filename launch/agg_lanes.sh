#!/usr/bin/env bash
# Serves one model in two lanes, one speculating and one plain, and routes each request to the faster.
#
# Each worker gets half of this machine's GPUs or cores. --speculate, --depth and their like go only to
# the speculating one. The default model and drafter are those of agg_spec_decoding.sh.
set -euo pipefail
# shellcheck source=launch/lib/launch.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/lib/launch.sh"

parse_options "$@"
[[ " ${WORKER_FLAGS[*]} " != *" --speculate"[\ =]"off "* ]] ||
    usage_error "--speculate off would make both lanes plain; name a drafter, or use agg.sh"
speculate_by_default
split_devices
prepare_cluster
start_worker "speculating worker" "${SHARES[0]}" "${WORKER_FLAGS[@]}"
start_worker "plain worker" "${SHARES[1]}" "${PLAIN_FLAGS[@]}" --speculate off
start_front
await_fleet both-lanes
announce
[[ -n $DRY_RUN ]] || cat <<'HINT'
With curl -i, the headers x-draftlane-lane and x-draftlane-route say where a request went, and why.
`draftlane status` compares the lanes, and `draftlane policy --lane plain --weight 5%` fixes one's share.

HINT
supervise
