#!/usr/bin/env bash
# Serves one model with speculative decoding: a frontend, a router and one worker.
#
# The default is Llama 3.1 8B with EAGLE-3 on a GPU, and SmolLM2 360M with n-gram lookup on a CPU.
# For another --model the worker picks the drafter, unless --speculate names one.
set -euo pipefail
# shellcheck source=launch/lib/launch.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/lib/launch.sh"

parse_options "$@"
speculate_by_default
serve_aggregated
