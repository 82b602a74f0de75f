# shellcheck shell=bash
# The library behind the launch scripts. A script calls `parse_options`, adjusts WORKER_FLAGS, and then
# calls `serve_aggregated` or builds its own topology from the same steps.

# shellcheck source=launch/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
# shellcheck source=launch/lib/commands.sh
source "$ROOT/launch/lib/commands.sh"
# shellcheck source=launch/lib/options.sh
source "$ROOT/launch/lib/options.sh"
# shellcheck source=launch/lib/devices.sh
source "$ROOT/launch/lib/devices.sh"
# shellcheck source=launch/lib/servers.sh
source "$ROOT/launch/lib/servers.sh"
# shellcheck source=launch/lib/supervise.sh
source "$ROOT/launch/lib/supervise.sh"

serve_aggregated() {
    prepare_frontend
    if ! locate_servers; then
        [[ $REQUEST_PLANE == tcp ]] || die "--request-plane nats needs NATS and etcd; $SERVER_ADVICE"
        say "Not running and not on PATH: ${MISSING_SERVERS[*]}. Using \`draftlane serve\`, which embeds everything"
        take_share "$GPUS"
        steer "${SHARE_VARIABLES[@]}"
        begin_supervision
        start server "$DRAFTLANE" serve "$MODEL" --http-host "$HTTP_HOST" --http-port "$HTTP_PORT" \
            "${FRONTEND_FLAGS[@]}" "${WORKER_FLAGS[@]}" "${SHARE_FLAGS[@]}"
        supervise
        return
    fi
    begin_supervision
    start_servers
    start_worker worker "$GPUS" "${WORKER_FLAGS[@]}"
    start_front
    await_fleet serving
    announce
    supervise
}

# All that comes before the workers, for a topology that one process cannot hold.
prepare_cluster() {
    prepare_frontend
    require_servers
    require_credentials
    begin_supervision
    start_servers
}

prepare_frontend() {
    # Checked first, or whatever holds the port could pass for our frontend.
    [[ -n $DRY_RUN ]] || probe can-listen "$HTTP_HOST" "$HTTP_PORT"
    set_up
    [[ $ROLE == head ]] || say "Serving $MODEL on $HARDWARE"
}

# Sets DRAFTLANE, the command. $DRAFTLANE_COMMAND names one that is installed elsewhere than in .venv.
set_up() {
    [[ -z $DRY_RUN ]] || say "Dry run: nothing is started"
    if [[ -n ${DRAFTLANE_COMMAND:-} ]]; then
        DRAFTLANE=$(command -v "$DRAFTLANE_COMMAND") || die "DRAFTLANE_COMMAND=$DRAFTLANE_COMMAND is not a program"
        return
    fi
    local setup=(bash "$ROOT/dev/setup.sh")
    # The simulated engine may pretend to be on any hardware.
    [[ $ENGINE == sim ]] || setup+=(--hardware "$HARDWARE")
    if [[ -n $DRY_RUN ]]; then show_command "${setup[@]}"; else "${setup[@]}"; fi
    DRAFTLANE=$VENV/bin/draftlane
    PATH=$VENV/bin:$PATH # vLLM looks there for ninja
}

# start_worker NAME SHARE FLAG...
start_worker() {
    local STEERING=("${STEERING[@]}") pair
    take_share "$2"
    for pair in "${SHARE_VARIABLES[@]}"; do
        local "${pair%%=*}" # for this worker only
        steer "$pair"
    done
    start "$1" "$DRAFTLANE" worker "$MODEL" --request-plane "$REQUEST_PLANE" "${@:3}" "${SHARE_FLAGS[@]}"
}

start_front() {
    start router "$DRAFTLANE" router
    start frontend "$DRAFTLANE" frontend --http-host "$HTTP_HOST" --http-port "$HTTP_PORT" --request-plane "$REQUEST_PLANE" \
        "${FRONTEND_FLAGS[@]}"
}

frontend_url() {
    local scheme=http
    ! has_flag --tls-cert-path || scheme=https
    case $HTTP_HOST in
        0.0.0.0) echo "$scheme://127.0.0.1:$HTTP_PORT" ;;
        ::) echo "$scheme://[::1]:$HTTP_PORT" ;;
        *:*) echo "$scheme://[$HTTP_HOST]:$HTTP_PORT" ;;
        *) echo "$scheme://$HTTP_HOST:$HTTP_PORT" ;;
    esac
}

# await_fleet QUESTION: waits until the frontend shows what the script has promised.
await_fleet() {
    await "$1" "$(frontend_url)" "$SERVED_NAME"
}

announce() {
    [[ -z $DRY_RUN ]] || return 0
    local url key=
    url=$(frontend_url)
    # shellcheck disable=SC2016 # for the reader's shell to expand
    [[ -z ${DRAFTLANE_API_KEY:-} ]] || key=' -H "Authorization: Bearer $DRAFTLANE_API_KEY"'
    cat <<READY

Ready after $SECONDS s: $SERVED_NAME at $url. Ctrl-C stops everything. Try:

curl $url/v1/chat/completions -H 'Content-Type: application/json'$key -d '{"model": "$SERVED_NAME", "messages": [{"role": "user", "content": "Write a poem about why Sakura trees are beautiful."}], "max_tokens": 250}'

READY
}
