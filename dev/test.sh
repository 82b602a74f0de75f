#!/usr/bin/env bash
# Installs what the checks need, then lints, type-checks and tests. No root is needed.
#
# Usage: bash dev/test.sh [--quick] [pytest arguments, such as tests/cluster or -k stop]
#   --quick      tests only the logic, in tests/unit. It needs no vLLM, servers or browser
#   -m thorough  runs the slow variants that are otherwise left out
#   --cold       starts every engine in a new interpreter, instead of forking it from a warm parent
#   --reverse    runs each file's tests last to first, to show that they do not depend on their order
#   --vllm 0.36  runs the given tests on the vLLM that GPUs get, in Triton's interpreter
#   -n0          runs one file at a time
set -euo pipefail
# shellcheck source=launch/lib/common.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../launch/lib/common.sh"
cd "$ROOT"

FAILED=()

main() {
    unset PYTHONDONTWRITEBYTECODE # or each process would compile its libraries again
    case ${1:-} in
        -h | --help) describe_script ;;
        --quick) quick "${@:2}" ;;
        *) full "$@" ;;
    esac
    ((${#FAILED[@]} == 0)) || die "these checks failed: $(printf '%s; ' "${FAILED[@]}" | sed 's/; $//')"
}

quick() {
    if [[ -x $VENV/bin/pytest ]]; then
        bash dev/setup.sh --dev
    else
        set_up_without_vllm
    fi
    PATH=$VENV/bin:$PATH
    lint
    check pytest pytest -n2 --override-ini testpaths=tests/unit "$@"
}

full() {
    bash dev/setup.sh --dev
    PYTHON=$VENV/bin/python bash dev/install_suffix.sh & # These take the core that the linters leave idle.
    local building=$!
    "$VENV/bin/python" -m tests.support.warm.registry &>/dev/null &
    local warming=$!
    PYTHON=$VENV/bin/python bash dev/install_gpu_vllm.sh &
    local fetching=$!
    PATH=$VENV/bin:$PATH:/usr/sbin
    bash dev/install_servers.sh
    bash dev/install_test_tools.sh
    lint
    check "the build for suffix decoding" wait "$building"
    check "the vLLM that GPUs get" wait "$fetching"
    wait "$warming" || say "vLLM's cache stays cold, so the tests will take longer"
    # Starting an engine takes one core, and cluster tests mostly wait.
    check pytest pytest -n3 --dist loadfile --no-loadscope-reorder "$@"
}

# In a folder of its own, so that a later setup still chooses the Python and the builds that suit the hardware.
set_up_without_vllm() {
    VENV=$VENV/quick
    local wanted
    wanted=$({ echo "$ROOT" && cat pyproject.toml dev/locks/{cpu,train,dev}.txt; } | sha256sum)
    [[ -f $VENV/stamp && $(<"$VENV/stamp") == "$wanted" ]] && return
    say "Installing Draftlane and the tools into $VENV"
    "${PYTHON:-python3}" -m venv "$VENV" || die "install python3-venv, or run \`bash dev/setup.sh --dev\`"
    local install=("$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile)
    "${install[@]}" --constraint dev/locks/cpu.txt --requirement dev/locks/dev.txt --editable . safetensors
    "${install[@]}" --constraint dev/locks/train.txt --no-deps speculators # `train` only looks for it
    echo "$wanted" >"$VENV/stamp"
}

lint() {
    local scripts
    mapfile -t scripts < <(find .ci container dev examples launch tests -type f \( -name '*.sh' -o -path .ci/run \))
    check "ruff check" ruff check
    check "ruff format" ruff format --check
    check shellcheck shellcheck --external-sources "${scripts[@]}"
    check "import rules" lint-imports --no-logo
    check "mypy" mypy
    check "mypy on the scripts" mypy container/install.py examples/speculation_report.py
}

check() {
    say "$1"
    "${@:2}" || FAILED+=("$1")
}

main "$@"
