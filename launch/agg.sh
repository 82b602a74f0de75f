#!/usr/bin/env bash
# Serves one model without speculation: a frontend, a router and one worker.
#
# The default is Llama 3.1 8B on a GPU, and SmolLM2 360M on a CPU.
set -euo pipefail
# shellcheck source=launch/lib/launch.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/lib/launch.sh"

parse_options "$@"
[[ -z $DRAFTER_FLAG ]] || usage_error "$DRAFTER_FLAG is for agg_spec_decoding.sh; agg.sh never speculates"
WORKER_FLAGS+=(--speculate off)
serve_aggregated
