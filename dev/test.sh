#!/usr/bin/env bash
# Installs what the checks need, then lints, type-checks and tests. No root is needed.
#
# Usage: bash dev/test.sh [pytest arguments, such as tests/unit or -k stop]
set -euo pipefail
# shellcheck source=launch/lib/common.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../launch/lib/common.sh"
[[ ${1:-} != @(-h|--help) ]] || { describe_script && exit; }
cd "$ROOT"

# Installing Debian's packages would take root, and start both servers as system services.
# Each is one program, so it is unpacked into .venv.
unpack_servers() {
    command -v apt-get >/dev/null || die "the tests need nats-server and etcd on PATH; install them"
    say "Fetching Debian's nats-server and etcd"
    local scratch=$VENV/debian package
    local apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$scratch/lists/partial"
    (cd "$scratch" && "${apt[@]}" update && "${apt[@]}" download nats-server etcd-server) ||
        die "apt could not fetch nats-server and etcd-server; put nats-server and etcd on PATH"
    for package in "$scratch"/*.deb; do dpkg-deb --extract "$package" "$scratch"; done
    find "$scratch"/usr/*bin -type f \( -name nats-server -o -name etcd \) -exec mv {} "$VENV/bin" \;
    rm -rf "$scratch"
}

FAILED=()
check() {
    say "$1"
    "${@:2}" || FAILED+=("$1")
}

bash dev/setup.sh --dev
PYTHON=$VENV/bin/python bash dev/install_suffix.sh
PATH=$VENV/bin:$PATH:/usr/sbin
{ command -v nats-server && command -v etcd; } >/dev/null || unpack_servers

mapfile -t scripts < <(find .ci dev examples launch tests -type f \( -name '*.sh' -o -path .ci/run \))
check "ruff check" ruff check
check "ruff format" ruff format --check
check shellcheck shellcheck --external-sources "${scripts[@]}"
check "import rules" lint-imports --no-logo
check "mypy" mypy
check "mypy on the scripts" mypy launch/lib/probe.py examples/speculation_report.py
check pytest pytest "$@"
((${#FAILED[@]} == 0)) || die "these checks failed: $(printf '%s; ' "${FAILED[@]}" | sed 's/; $//')"
