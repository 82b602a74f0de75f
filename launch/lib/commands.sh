# shellcheck shell=bash
# The environment of the commands that a script runs, and how a dry run shows them.

STEERING=() # names of the variables that the script has chosen

# steer NAME=VALUE...: exports them, and has a dry run show them.
steer() {
    local pair
    for pair in "$@"; do
        export "${pair?}"
        STEERING+=("${pair%%=*}")
    done
}

# steer_by_default NAME=VALUE: the operator's own value wins.
steer_by_default() {
    local name=${1%%=*}
    steer "$name=${!name:-${1#*=}}"
}

# Prints a command as it would be typed, with the variables that steer it. Secrets are masked.
show_command() {
    local name words=() credentials='[^/,]*@'
    if [[ $1 == "${DRAFTLANE:-}" ]]; then
        for name in NATS_SERVER ETCD_ENDPOINTS; do
            [[ -z ${!name:-} ]] || words+=("$name=$(sed -E "s|$credentials|***@|g" <<<"${!name}")")
        done
        for name in DRAFTLANE_API_KEY DRAFTLANE_ADMIN_KEY HF_TOKEN HUGGING_FACE_HUB_TOKEN \
            NATS_AUTH_{TOKEN,USERNAME,PASSWORD} ETCD_AUTH_{USERNAME,PASSWORD}; do
            [[ -z ${!name:-} ]] || words+=("$name=***")
        done
        for name in "${STEERING[@]}"; do words+=("$name=$(quoted "${!name}")"); done
        # The worker sets these itself.
        [[ $2 != @(worker|serve) ]] || mapfile -t -O "${#words[@]}" words < <(probe profile "$HARDWARE" "$MODEL")
    fi
    for name in "$@"; do words+=("$(quoted "$name")"); done
    echo "${words[*]}"
}

quoted() {
    if [[ $1 =~ ^[[:alnum:]_./:=,@+-]+$ ]]; then printf %s "$1"; else printf %s "${1@Q}"; fi
}
