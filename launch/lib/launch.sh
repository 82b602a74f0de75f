# shellcheck shell=bash
# A launch script lists its components, and hands them to the launcher in components/draftlane/launcher.

# shellcheck source=launch/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

export DRAFTLANE_COMPONENTS=

# component NAME COMMAND...: the launcher fills in the words in capitals, and --dry-run shows the result.
#
#   MODEL, HOST, PORT, PLANE  --model, --http-host, --http-port and --request-plane
#   FRONTEND_FLAGS            TLS flags and limits
#   WORKER_FLAGS              every flag that is not the launcher's or the frontend's, and the default drafter
#   PREFILL_FLAGS             the same, less --weight and those that only a worker that drafts can use
#   PLAIN_FLAGS               the same, less --lane and all that concern speculation
#   DEVICE_FLAGS              what a worker needs to span its GPUs, or to share one
#   PYTHON, ENDPOINT          with --framework: that engine's Python, and where upstream's worker serves
#   UPSTREAM_FLAGS            the drafter in that engine's spelling, and every flag that is not ours
#   LANE_FLAGS                the worker's flags that concern the lane, such as --lane and the parsers
component() {
    DRAFTLANE_COMPONENTS+="${*@Q}"$'\n'
}

# launch TOPOLOGY FLAG...: sets up, starts NATS and etcd if need be, and then runs the components.
launch() {
    local word
    for word in "${@:2}"; do
        [[ $word != @(-h|--help) ]] || { show_help && exit; }
    done
    find_python
    exec "$BASE_PYTHON" "$ROOT/launch/lib/launcher.py" "$1" "$0" "${@:2}"
}

show_help() {
    echo "Usage: bash launch/${0##*/} [options] [worker and vLLM flags]"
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
  --api-keys-file FILE      or a key for each team, as `name: key` lines
  --metrics-key KEY         a key that only reads /metrics [$DRAFTLANE_METRICS_KEY]
  --admin-key KEY           require this key to change policy [$DRAFTLANE_ADMIN_KEY]
  --request-plane tcp|nats  what carries token streams; default tcp
  --dry-run                 print each command with its environment, and run none
  -h, --help

TLS flags, limits and --remote-prefill go to the frontend: see `draftlane frontend --help`.
Every other flag goes to the worker: see `draftlane worker --help`.

NATS and etcd are used where $NATS_SERVER and $ETCD_ENDPOINTS point, or on their usual local ports. One that
does not answer there is started from PATH. Failing that, a script with one worker runs everything in one
process, which needs neither; the others fetch both into .venv.
HELP
}
