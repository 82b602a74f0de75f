# shellcheck shell=bash
# The library behind the launch scripts. A script calls `parse_options`, adjusts WORKER_FLAGS, and then
# calls `serve_aggregated` or builds its own topology from the same steps.

# shellcheck source=launch/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
# shellcheck source=launch/lib/options.sh
source "$ROOT/launch/lib/options.sh"
# shellcheck source=launch/lib/servers.sh
source "$ROOT/launch/lib/servers.sh"
# shellcheck source=launch/lib/supervise.sh
source "$ROOT/launch/lib/supervise.sh"

serve_aggregated() {
    local listen=(--http-host "$HTTP_HOST" --http-port "$HTTP_PORT") plane=(--request-plane "$REQUEST_PLANE")
    # Checked first, or whatever holds the port could pass for our frontend.
    if [[ -n $DRY_RUN ]]; then say "Dry run: nothing is started"; else probe can-listen "$HTTP_HOST" "$HTTP_PORT"; fi
    set_up
    say "Serving $MODEL on $HARDWARE"
    if ! locate_servers; then
        [[ $REQUEST_PLANE == tcp ]] ||
            die "--request-plane nats needs NATS and etcd; start them with \`docker compose -f $ROOT/dev/docker-compose.yml up -d\`"
        say "Not running and not on PATH: ${MISSING_SERVERS[*]}. Using \`draftlane serve\`, which embeds everything"
        become "$DRAFTLANE" serve "$MODEL" "${listen[@]}" "${WORKER_FLAGS[@]}"
    fi

    begin_supervision
    start_servers
    start worker "$DRAFTLANE" worker "$MODEL" "${plane[@]}" "${WORKER_FLAGS[@]}"
    start router "$DRAFTLANE" router
    start frontend "$DRAFTLANE" frontend "${listen[@]}" "${plane[@]}"
    [[ -z $DRY_RUN ]] || return 0
    announce_when_ready
    supervise
}

# Sets DRAFTLANE, the command. $DRAFTLANE_COMMAND names one that is installed elsewhere than in .venv.
set_up() {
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

become() {
    [[ -n $DRY_RUN ]] || exec "$@"
    show_command "$@"
    exit
}

# Prints a command as it would be typed, with the variables that steer it. Secrets are masked.
show_command() {
    local name words=() credentials='[^/,]*@'
    if [[ $1 == "${DRAFTLANE:-}" ]]; then
        for name in NATS_SERVER ETCD_ENDPOINTS; do
            [[ -z ${!name:-} ]] || words+=("$name=$(sed -E "s|$credentials|***@|g" <<<"${!name}")")
        done
        for name in DRAFTLANE_API_KEY DRAFTLANE_ADMIN_KEY HF_TOKEN HUGGING_FACE_HUB_TOKEN; do
            [[ -z ${!name:-} ]] || words+=("$name=***")
        done
    fi
    for name in "$@"; do
        if [[ $name =~ ^[[:alnum:]_./:=,@+-]+$ ]]; then words+=("$name"); else words+=("${name@Q}"); fi
    done
    echo "${words[*]}"
}

announce_when_ready() {
    local host=$HTTP_HOST
    case $host in
        0.0.0.0) host=127.0.0.1 ;;
        ::) host='[::1]' ;;
        *:*) host="[$host]" ;;
    esac
    local url=http://$host:$HTTP_PORT key=
    await serving "$url" "$SERVED_NAME"
    # shellcheck disable=SC2016 # for the reader's shell to expand
    [[ -z ${DRAFTLANE_API_KEY:-} ]] || key=' -H "Authorization: Bearer $DRAFTLANE_API_KEY"'
    cat <<READY

Ready after $SECONDS s: $SERVED_NAME at $url. Ctrl-C stops everything. Try:

curl $url/v1/chat/completions -H 'Content-Type: application/json'$key -d '{"model": "$SERVED_NAME", "messages": [{"role": "user", "content": "Write a poem about why Sakura trees are beautiful."}], "max_tokens": 250}'

READY
}
