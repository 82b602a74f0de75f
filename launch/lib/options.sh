# shellcheck shell=bash disable=SC2034 # the variables set here are for the scripts
# The command line that all launch scripts share.

shopt -s extglob

MODEL=${DRAFTLANE_MODEL:-}
HARDWARE=
HTTP_HOST=127.0.0.1
HTTP_PORT=${DYN_HTTP_PORT:-8000}
DRY_RUN=
SERVED_NAME=
ENGINE=vllm
DRAFTER_FLAG= # the flag with which the operator chose a drafter, if any
REQUEST_PLANE=tcp
GPUS=
ROLE='' HEAD='' INTERFACE='' RDMA_DEVICES=''
SPANS_NODES= # set by a script that takes those four
GIVEN=()     # the name of every flag on the command line
FRONTEND_OPTIONS='--tls-@(cert|key)-path|--max-@(body-bytes|json-depth|json-items|prompt-bytes|choices|requests)|--client-timeout'
FRONTEND_FLAGS=()
WORKER_FLAGS=()
PLAIN_FLAGS=() # the same without those about the drafter

show_help() {
    echo "Usage: bash launch/$(basename "$0") [options] [worker and vLLM flags]"
    echo
    describe_script
    cat <<'HELP'

Options:
  --model MODEL             a name on the Hugging Face Hub, or a folder [$DRAFTLANE_MODEL]
  --hardware KIND           mi300x, mi355x, cuda or cpu; detected by default
  --gpus LIST               such as 0,1,2,3; a worker spans its GPUs unless told its parallelism
  --http-host HOST          default 127.0.0.1
  --http-port PORT          default 8000 [$DYN_HTTP_PORT]
  --api-key KEY             require this key of clients [$DRAFTLANE_API_KEY]
  --admin-key KEY           require this key to change policy [$DRAFTLANE_ADMIN_KEY]
  --request-plane tcp|nats  what carries token streams; default tcp
  --dry-run                 print each command with its environment, and run none
  -h, --help

TLS flags and limits go to the frontend: see `draftlane frontend --help`.
Every other flag goes to the worker: see `draftlane worker --help`.

NATS and etcd are used where $NATS_SERVER and $ETCD_ENDPOINTS point, or on their usual local ports. One that
does not answer there is started from PATH. Failing that, a script with one worker runs everything in one
process, which needs neither; the others fetch both into .venv.
HELP
}

# Anyone on the machine can read a process's arguments. When they hold a secret, this moves it to the
# environment and replaces the process.
hide_secrets() {
    local kept=() moved='' variable
    while (($#)); do
        case ${1%%=*} in
            --api-key | --api_key) variable=DRAFTLANE_API_KEY ;;
            --admin-key | --admin_key) variable=DRAFTLANE_ADMIN_KEY ;;
            --hf-token | --hf_token) variable=HF_TOKEN ;;
            *) kept+=("$1") && shift && continue ;;
        esac
        take_value "$@"
        export "$variable=$VALUE"
        shift "$WORDS"
        moved=yes
    done
    [[ -z $moved ]] || exec "$BASH" "$0" "${kept[@]}"
}

parse_options() {
    hide_secrets "$@"
    [[ ${1:--} == -* ]] || usage_error "'$1' is not a flag; to serve that model, say --model $1"
    local flag
    while (($#)); do
        flag=${1%%=*} WORDS=1
        [[ $flag != -* ]] || GIVEN+=("${flag//_/-}")
        case ${flag//_/-} in
            -h | --help) show_help && exit ;;
            --dry-run) DRY_RUN=yes ;;
            --model) take_value "$@" && MODEL=$VALUE ;;
            --http-host) take_value "$@" && HTTP_HOST=$VALUE ;;
            --http-port) take_value "$@" && HTTP_PORT=$VALUE ;;
            --request-plane) take_value "$@" && REQUEST_PLANE=$VALUE ;;
            --gpus) take_value "$@" && GPUS=$VALUE ;;
            --role) take_value "$@" && ROLE=$VALUE ;;
            --head) take_value "$@" && HEAD=$VALUE ;;
            --interface) take_value "$@" && INTERFACE=$VALUE ;;
            --rdma-devices) take_value "$@" && RDMA_DEVICES=$VALUE ;;
            @($FRONTEND_OPTIONS)) take_value "$@" && FRONTEND_FLAGS+=("${flag//_/-}" "$VALUE") ;;
            # The rest are the worker's, though some matter here too.
            --hardware) take_value "$@" && HARDWARE=$VALUE ;;&
            --engine) take_value "$@" && ENGINE=$VALUE ;;&
            --served-model-name) take_value "$@" && SERVED_NAME=$VALUE ;;&
            --speculate | --speculative-config | --speculative-config.* | -sc | -sc.* | --spec-@(method|model|tokens))
                DRAFTER_FLAG=$flag
                ;&
            --depth | --max-depth) take_value "$@" && WORKER_FLAGS+=("${@:1:WORDS}") ;;
            *) WORKER_FLAGS+=("${@:1:WORDS}") PLAIN_FLAGS+=("${@:1:WORDS}") ;;
        esac
        shift "$WORDS"
    done
    if [[ ! $HTTP_PORT =~ ^[1-9][0-9]{0,4}$ ]] || ((HTTP_PORT > 65535)); then
        usage_error "the HTTP port is '$HTTP_PORT'; give --http-port a number from 1 to 65535"
    fi
    [[ $REQUEST_PLANE == @(tcp|nats) ]] || usage_error "--request-plane is '$REQUEST_PLANE'; use tcp or nats"
    [[ -n $SPANS_NODES ]] || refuse_given '--role|--head|--interface|--rdma-devices' "is for disagg_spec_decoding.sh"
    find_python
    resolve_hardware
    check_gpus
    choose_model
}

# has_flag PATTERN: sets FLAG to the first on the command line that matches.
has_flag() {
    for FLAG in "${GIVEN[@]}"; do
        [[ $FLAG != @($1) ]] || return 0
    done
    return 1
}

# refuse_given PATTERN REASON
refuse_given() {
    ! has_flag "$1" || usage_error "$FLAG $2"
}

speculate_by_default() {
    [[ $MODEL != "$DEFAULT_MODEL" || -n $DRAFTER_FLAG ]] || WORKER_FLAGS+=(--speculate "$DEFAULT_DRAFTER")
}

choose_model() {
    if [[ $HARDWARE == cpu ]]; then
        DEFAULT_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct DEFAULT_DRAFTER=ngram
    else
        DEFAULT_MODEL=meta-llama/Meta-Llama-3.1-8B-Instruct DEFAULT_DRAFTER=eagle3:yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
    fi
    MODEL=${MODEL:-$DEFAULT_MODEL}
    SERVED_NAME=${SERVED_NAME:-$MODEL}
}
