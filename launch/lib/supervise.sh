# shellcheck shell=bash
# Starts children, notices the first that dies, and leaves none behind.
#
# Each child leads its own process group. So Ctrl-C reaches only the launcher, which stops them in order, and
# what a child spawned, such as vLLM's engine core, can be stopped after the child itself is gone.

CHILDREN=() # process ids, oldest first
declare -A CHILD_NAME=() CHILD_LOG=()
GRACE_SECONDS=3 # until the launcher is ready there are no streams to finish
FAILURE=

begin_supervision() {
    [[ -z $DRY_RUN ]] || return 0
    command -v setsid >/dev/null || die "setsid is not on PATH; install util-linux"
    LOG_DIR=$(mktemp -d -t draftlane.XXXXXX)
    # No trap sees SIGKILL, but this pipe closes however the launcher ends.
    # shellcheck disable=SC2016
    exec {WATCHDOG}> >(exec setsid "$BASH" -c 'source "$1" && watchdog "$2"' draftlane-watchdog "${BASH_SOURCE[0]}" "$LOG_DIR")
    WATCHDOG_PID=$!
    trap end_supervision EXIT
    trap 'exit 0' INT TERM HUP
}

# Each line of input lists the launcher's children. When the input ends, this stops those of the last line.
watchdog() {
    local line
    while read -ra line; do CHILDREN=("${line[@]}"); done
    stop_children
    rm -rf "$1"
}

tell_watchdog() {
    echo "${CHILDREN[*]}" >&"$WATCHDOG"
}

# start NAME COMMAND...: runs a child that writes to the launcher's output.
start() {
    local name=$1
    shift
    if [[ -n $DRY_RUN ]]; then
        show_command "$@"
        return
    fi
    setsid "$@" </dev/null {WATCHDOG}>&- &
    CHILDREN+=($!)
    CHILD_NAME[$!]=$name
    tell_watchdog
}

# start_quietly NAME COMMAND...: runs a child whose output is shown only if it fails.
start_quietly() {
    if [[ -n $DRY_RUN ]]; then
        start "$@"
    else
        start "$@" &>"$LOG_DIR/$1.log"
        CHILD_LOG[$!]=$LOG_DIR/$1.log
    fi
}

# await QUESTION...: runs a probe that blocks, and gives up as soon as a child dies.
await() {
    [[ -z $DRY_RUN ]] || return 0
    start probe "$BASE_PYTHON" "$ROOT/launch/lib/probe.py" "$@"
    local waiter=$!
    while is_running "$waiter"; do
        check_children "$waiter"
        sleep 0.05
    done
    unset 'CHILDREN[-1]'
    tell_watchdog
    wait "$waiter" || exit
    check_children
}

# Runs until a signal, or until a child dies.
supervise() {
    [[ -z $DRY_RUN ]] || return 0
    GRACE_SECONDS=60
    while true; do
        check_children
        sleep 0.25
    done
}

# check_children [EXCEPT]: exits with the status of a child that has died.
check_children() {
    local pid status=0
    for pid in "${CHILDREN[@]}"; do
        if [[ $pid != "${1:-}" ]] && ! is_running "$pid"; then
            wait "$pid" || status=$?
            [[ -z ${CHILD_LOG[$pid]:-} ]] || tail -n 20 "${CHILD_LOG[$pid]}" >&2
            FAILURE="${CHILD_NAME[$pid]} exited with status $status"
            GRACE_SECONDS=3
            exit $((status ? status : 1))
        fi
    done
}

end_supervision() {
    set +e
    trap 'DEADLINE=0' INT TERM
    trap '' HUP PIPE
    [[ -n $FAILURE ]] || say "Stopping"
    stop_children 2>/dev/null
    tell_watchdog
    exec {WATCHDOG}>&-
    wait "$WATCHDOG_PID"
    [[ -z $FAILURE ]] || printf 'error: %s, so everything was stopped\n' "$FAILURE" >&2
}

# Newest first, so that the frontend drains before its worker goes, and the servers outlive their clients.
# Whatever is left when the grace runs out, or at a second Ctrl-C, is killed.
stop_children() {
    local pid
    DEADLINE=$((SECONDS + GRACE_SECONDS))
    while ((${#CHILDREN[@]})); do
        pid=${CHILDREN[-1]}
        kill -TERM "$pid" 2>/dev/null
        while is_running "$pid" && ((SECONDS < DEADLINE)); do sleep 0.05; done
        kill -KILL -- "-$pid" 2>/dev/null
        wait "$pid" 2>/dev/null
        unset 'CHILDREN[-1]'
    done
}

is_running() {
    kill -0 "$1" 2>/dev/null
}
