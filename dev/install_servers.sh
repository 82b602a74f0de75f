#!/usr/bin/env bash
# Puts Debian's nats-server and etcd into .venv, unless both are on PATH.
set -euo pipefail
# shellcheck source=launch/lib/common.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../launch/lib/common.sh"
# shellcheck source=dev/lib/debian.sh
source "$ROOT/dev/lib/debian.sh"
[[ ${1:-} != @(-h|--help) ]] || { describe_script && exit; }

PATH=$VENV/bin:$PATH:/usr/sbin
{ command -v nats-server && command -v etcd; } >/dev/null && exit
install_programs nats-server nats-server etcd-server etcd
