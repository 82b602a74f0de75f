# shellcheck shell=bash
# Starts children, starts again those that die after a good start, and leaves none behind.
#
# Each child leads its own process group. So Ctrl-C reaches only the launcher, which stops them in order, and
# what a child spawned, such as vLLM's engine core, can be stopped after the child itself is gone.

NAMES=()    # of the children, oldest first
CHILDREN=() # the process ids of those that run, in the same order
declare -A PID=() COMMAND=() LOG=() STARTED_AT=() PAUSE=() DUE_AT=()
LONGEST_PAUSE=30 # a child that lived twice this long starts over with the shortest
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

list_children() {
    local name
    CHILDREN=()
    for name in "${NAMES[@]}"; do
        [[ -z ${PID[$name]:-} ]] || CHILDREN+=("${PID[$name]}")
    done
    tell_watchdog
}

tell_watchdog() {
    echo "${CHILDREN[*]}" >&"$WATCHDOG"
}

# start NAME COMMAND...: runs a child that writes to the launcher's output.
start() {
    local name=$1 variable variables=()
    shift
    if [[ -n $DRY_RUN ]]; then
        show_command "$@"
        return
    fi
    for variable in "${STEERING[@]}"; do variables+=("$variable=${!variable}"); done
    variables+=("DRAFTLANE_READY_FILE=$LOG_DIR/$name.ready")
    NAMES+=("$name")
    COMMAND[$name]="export ${variables[*]@Q}; exec setsid ${*@Q}"
    spawn "$name"
}

# start_quietly NAME COMMAND...: runs a server, whose output is shown only if it fails.
start_quietly() {
    [[ -n $DRY_RUN ]] || LOG[$1]=$LOG_DIR/$1.log
    start "$@"
}

spawn() {
    (
        exec </dev/null {WATCHDOG}>&-
        [[ -z ${LOG[$1]:-} ]] || exec &>"${LOG[$1]}"
        eval "${COMMAND[$1]}"
    ) &
    PID[$1]=$! STARTED_AT[$1]=$SECONDS
    list_children
}

# await QUESTION...: runs a probe that blocks, and gives up as soon as a child dies.
await() {
    [[ -z $DRY_RUN ]] || return 0
    local name others=("${NAMES[@]}")
    start probe "$BASE_PYTHON" "$ROOT/launch/lib/probe.py" "$@"
    while
        for name in "${others[@]}"; do ! has_died "$name" || give_up "$name"; done
        is_running "${PID[probe]}"
    do sleep 0.05; done
    NAMES=("${others[@]}")
    list_children
    wait "${PID[probe]}" || exit
}

# Runs until a signal, or until a child dies that has never been ready.
supervise() {
    [[ -z $DRY_RUN ]] || return 0
    local name
    GRACE_SECONDS=60
    while true; do
        for name in "${NAMES[@]}"; do
            if [[ -z ${PID[$name]} ]]; then
                ((SECONDS < ${DUE_AT[$name]})) || spawn "$name"
            elif has_died "$name"; then
                [[ -n ${LOG[$name]:-} || -e $LOG_DIR/$name.ready ]] || give_up "$name"
                plan_restart "$name"
            fi
        done
        sleep 0.25
    done
}

# has_died NAME: if so, this sets STATUS, and stops what the child has left behind.
has_died() {
    ! is_running "${PID[$1]}" || return 1
    STATUS=0
    wait "${PID[$1]}" 2>/dev/null || STATUS=$?
    kill -KILL -- "-${PID[$1]}" 2>/dev/null || true
    [[ -z ${LOG[$1]:-} ]] || tail -n 20 "${LOG[$1]}" >&2
    PID[$1]=
    list_children
}

plan_restart() {
    local pause=$((2 * ${PAUSE[$1]:-0}))
    ((pause && SECONDS - ${STARTED_AT[$1]} < 2 * LONGEST_PAUSE)) || pause=1
    ((pause < LONGEST_PAUSE)) || pause=$LONGEST_PAUSE
    PAUSE[$1]=$pause DUE_AT[$1]=$((SECONDS + pause))
    say "The $1 exited with status $STATUS. Starting it again in $pause s"
}

give_up() {
    FAILURE="$1 exited with status $STATUS" GRACE_SECONDS=3
    exit $((STATUS ? STATUS : 1))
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
