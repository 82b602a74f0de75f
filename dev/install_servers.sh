#!/usr/bin/env bash
# Puts Debian's nats-server and etcd into .venv, unless both are on PATH.
#
# Installing the packages would take root, and start both as system services. Each is one program, so it is
# only unpacked.
set -euo pipefail
# shellcheck source=launch/lib/common.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../launch/lib/common.sh"
[[ ${1:-} != @(-h|--help) ]] || { describe_script && exit; }

PATH=$VENV/bin:$PATH:/usr/sbin
{ command -v nats-server && command -v etcd; } >/dev/null && exit
[[ -d $VENV/bin ]] || die "there is no .venv; run \`bash dev/setup.sh\`"
command -v apt-get >/dev/null || die "nats-server and etcd are needed on PATH; install them"

say "Fetching Debian's nats-server and etcd"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
mkdir -p "$scratch/lists/partial"
(cd "$scratch" && "${apt[@]}" update && "${apt[@]}" download nats-server etcd-server) ||
    die "apt could not fetch nats-server and etcd-server; put nats-server and etcd on PATH"
for package in "$scratch"/*.deb; do dpkg-deb --extract "$package" "$scratch"; done
find "$scratch"/usr/*bin -type f \( -name nats-server -o -name etcd \) -exec mv {} "$VENV/bin" \;
