#!/usr/bin/env bash
# Runs the image that build.sh made, on the host's network and with its GPUs.
#
# Usage: ./container/run.sh [-it] [--framework vllm|sglang|trtllm] [options] [-- COMMAND...]
#   -it                  gives a terminal; without a COMMAND, a shell
#   --mount-workspace    runs this checkout instead of the image's copy. Its .venv stays hidden
#   --hardware KIND      mi300x, mi355x, cuda or cpu; default: detected
#   --image NAME         default: draftlane:latest-FRAMEWORK-rocm, -cuda or -cpu
#   --name NAME          names the container
#   --hf-cache FOLDER    where models are kept; default: $HF_HOME or ~/.cache/huggingface
#   --rdma, --no-rdma    passes the RDMA devices; default: if the host has any
#   -e NAME[=VALUE]      sets a variable
#   -v HOST:CONTAINER    mounts a folder
#   --dry-run            prints the command
#
# HF_TOKEN and Draftlane's other variables pass through by name, so no secret is in the process list.
# DOCKER=podman runs it with that program.
set -euo pipefail
# shellcheck source=container/lib.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/lib.sh"

PASSED_ON=(
    HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_ENDPOINT HF_HUB_OFFLINE
    DRAFTLANE_{API,ADMIN,METRICS}_KEY VLLM_API_KEY
    DRAFTLANE_{MODEL,LOG,LOG_FORMAT,NODE_ADDRESS,PORTS,STALL_SECONDS} DYN_HTTP_PORT
    NATS_SERVER NATS_AUTH_{TOKEN,USERNAME,PASSWORD}
    NATS_TLS_{CA_CERT_PATH,CLIENT_CERT_PATH,CLIENT_KEY_PATH,INSECURE}
    DYN_TCP_TLS_{{,CLIENT_}{CERT,KEY,CA_CERT}_PATH,SERVER_NAME}
    ETCD_ENDPOINTS ETCD_AUTH_{USERNAME,PASSWORD,CA,CLIENT_CERT,CLIENT_KEY}
    {HIP,ROCR,CUDA}_VISIBLE_DEVICES UCX_{TLS,NET_DEVICES} MORI_RDMA_DEVICES
)
# The launch scripts give running requests 60 s to finish.
FLAGS=(--rm --init --stop-timeout 70 --network host --ipc host)
COMMAND=()

main() {
    local image='' terminal='' rdma='' cache=${HF_HOME:-$HOME/.cache/huggingface} name
    [[ ! -d $HOST/dev/infiniband ]] || rdma=yes
    while (($#)); do
        WORDS=1
        case $1 in
            -it | -ti) terminal=yes && FLAGS+=(--interactive --tty) ;;
            --mount-workspace) mount_workspace ;;
            --image | --image=*) take_value "$@" && image=$VALUE ;;
            --name | --name=*) take_value "$@" && FLAGS+=(--name "$VALUE") ;;
            --hf-cache | --hf-cache=*) take_value "$@" && cache=$VALUE ;;
            --rdma) rdma=yes ;;
            --no-rdma) rdma= ;;
            -e | --env | --env=*) take_value "$@" && set_variable "$VALUE" ;;
            -v | --volume | --volume=*) take_value "$@" && FLAGS+=(--volume "$VALUE") ;;
            --) take_command "${@:2}" && break ;;
            [^-]*) take_command "$@" && break ;;
            *) shared_option "$@" ;;
        esac
        shift "$WORDS"
    done
    choose_build
    [[ -n $terminal || ${#COMMAND[@]} -gt 0 ]] ||
        usage_error "there is nothing to run; add -it for a shell, or a command after --"

    pass_gpus
    [[ -z $rdma ]] || FLAGS+=(--device /dev/infiniband --cap-add IPC_LOCK --ulimit memlock=-1)
    for name in "${PASSED_ON[@]}"; do [[ -z ${!name:-} ]] || FLAGS+=(--env "$name"); done
    FLAGS+=(--volume "$(realpath -m "$cache"):/root/.cache/huggingface")
    image=${image:-$DEFAULT_IMAGE}
    [[ -n $DRY_RUN ]] || prepare_host "$cache" "$image"
    become_docker run "${FLAGS[@]}" "$image" "${COMMAND[@]}"
}

# The host's .venv is for the host's Python and hardware. An empty volume covers it.
mount_workspace() {
    FLAGS+=(--volume "$ROOT:/workspace")
    [[ ! -d $VENV ]] || FLAGS+=(--volume /workspace/.venv)
}

pass_gpus() {
    case $BUILD in
        rocm)
            FLAGS+=(--device /dev/kfd --device /dev/dri --group-add video)
            FLAGS+=(--cap-add SYS_PTRACE --security-opt seccomp=unconfined)
            ;;
        cuda) FLAGS+=(--gpus all) ;;
        cpu) FLAGS+=(--cap-add SYS_NICE) ;; # vLLM binds its memory to a NUMA node
    esac
}

# Docker reads a variable that has no value from its own environment, which other users cannot see.
set_variable() {
    local name=${1%%=*}
    [[ $name =~ ^[[:alpha:]_][[:alnum:]_]*$ ]] || usage_error "-e takes NAME or NAME=VALUE, with a variable's name"
    if [[ " ${PASSED_ON[*]} " != *" $name "* ]]; then
        [[ ${name^^} == *@(TOKEN|KEY|SECRET|PASSWORD)* ]] || { FLAGS+=(--env "$1") && return; }
        PASSED_ON+=("$name")
    fi
    [[ $1 != *=* ]] || export "${1?}"
}

# Secrets among the command's flags move to the variables that Draftlane reads instead.
take_command() {
    local flag
    while (($#)); do
        flag=${1%%=*} WORDS=1
        case ${flag//_/-} in
            --api-key) take_api_keys "$@" ;;
            --admin-key) take_value "$@" && export DRAFTLANE_ADMIN_KEY=$VALUE ;;
            --metrics-key) take_value "$@" && export DRAFTLANE_METRICS_KEY=$VALUE ;;
            --hf-token) take_value "$@" && export HF_TOKEN=$VALUE ;;
            *) COMMAND+=("$1") ;;
        esac
        shift "$WORDS"
    done
}

# As in vLLM, --api-key takes several. The last is the model if it has a slash, and the model is not named first.
take_api_keys() {
    take_value "$@"
    if [[ $1 != *=* ]]; then
        local words=("$@") line=" ${COMMAND[*]} $* "
        while [[ ${words[WORDS]:--} != -* ]]; do WORDS=$((WORDS + 1)); done
        if ((WORDS > 2)) && [[ ${words[WORDS - 1]} == */* && $line == *\ @(serve|check)\ -* && $line != *\ --model[\ =]* ]]; then
            ((WORDS == $#)) || die "MODEL cannot be told from the values of --api-key; put it first"
            WORDS=$((WORDS - 1))
        fi
        VALUE=$(printf '%s\n' "${words[@]:1:WORDS-1}")
    fi
    export DRAFTLANE_API_KEY=$VALUE
}

# Left alone, Docker would make the cache as root, and look for our own image on Docker Hub.
prepare_host() {
    mkdir -p "$1" || die "cannot create $1; name another folder with --hf-cache"
    local found
    if [[ $2 == "$DEFAULT_IMAGE" ]] && found=$("$DOCKER" images --quiet "$2" 2>/dev/null) && [[ -z $found ]]; then
        die "there is no image $2; run \`$ROOT/container/build.sh --hardware $HARDWARE --framework $FRAMEWORK\`"
    fi
}

main "$@"
