#!/usr/bin/env bash
# Serves one model with prefill and speculative decode on separate workers, which pass the prompt's KV.
#
# With no --role, everything runs on this machine, and each worker gets half of its GPUs or cores.
# Across nodes, run one head and any number of workers, which may join and leave while it serves:
#
#   --role head --interface NAME          NATS, etcd, the router and the frontend
#   --role prefill|decode --head ADDRESS  one worker; give all of them the same model and drafter
#   --interface NAME                      this node's link to the others, which must be a private network;
#                                         for a worker the default is the one that leads to the head
#   --rdma-devices LIST                   the adapters that carry KV, such as mlx5_0,mlx5_1
#   --connector nixl|moriio               what moves the KV; default nixl
#
# Every node needs the same NATS_AUTH_TOKEN, ETCD_AUTH_USERNAME and ETCD_AUTH_PASSWORD in its environment.
# The default model and drafter are those of agg_spec_decoding.sh. docs/multi-node.md is the guide.
set -euo pipefail
# shellcheck source=launch/lib/launch.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/lib/launch.sh"

component "prefill worker" draftlane worker MODEL --request-plane PLANE --role prefill PREFILL_FLAGS DEVICE_FLAGS
component "decode worker" draftlane worker MODEL --request-plane PLANE --role decode WORKER_FLAGS DEVICE_FLAGS
component router draftlane router
component frontend draftlane frontend --http-host HOST --http-port PORT --request-plane PLANE FRONTEND_FLAGS

launch disaggregated "$@"
