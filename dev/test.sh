#!/usr/bin/env bash
# Installs what the checks need, then lints, type-checks and tests. No root is needed.
#
# Usage: bash dev/test.sh [pytest arguments, such as tests/unit or -k stop]
#   -m thorough  runs the slow variants that are otherwise left out
set -euo pipefail
# shellcheck source=launch/lib/common.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../launch/lib/common.sh"
[[ ${1:-} != @(-h|--help) ]] || { describe_script && exit; }
cd "$ROOT"

FAILED=()
check() {
    say "$1"
    "${@:2}" || FAILED+=("$1")
}

unset PYTHONDONTWRITEBYTECODE # or each of some fifty engines would compile PyTorch and vLLM again
bash dev/setup.sh --dev
PYTHON=$VENV/bin/python bash dev/install_suffix.sh & # These take the core that the linters leave idle.
building=$!
"$VENV/bin/python" -m tests.support.warm_vllm &>/dev/null &
warming=$!
PATH=$VENV/bin:$PATH:/usr/sbin
bash dev/install_servers.sh
bash dev/install_test_tools.sh

mapfile -t scripts < <(find .ci container dev examples launch tests -type f \( -name '*.sh' -o -path .ci/run \))
check "ruff check" ruff check
check "ruff format" ruff format --check
check shellcheck shellcheck --external-sources "${scripts[@]}"
check "import rules" lint-imports --no-logo
check "mypy" mypy
check "mypy on the scripts" mypy container/install.py examples/speculation_report.py
check "the build for suffix decoding" wait "$building"
wait "$warming" || say "vLLM's cache stays cold, so the tests will take longer"
# Starting an engine takes one core, and cluster tests mostly wait. Add -n0 to run one file at a time.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
check pytest pytest -n3 --dist loadfile --no-loadscope-reorder "$@"
((${#FAILED[@]} == 0)) || die "these checks failed: $(printf '%s; ' "${FAILED[@]}" | sed 's/; $//')"
