# shellcheck shell=bash disable=SC2034 # the variables set here are for the scripts
# Which GPUs or cores each worker gets. A share is a list of GPUs, or on a CPU a number of cores.

SHARES=()
SHARES_ONE_GPU=

check_gpus() {
    [[ -n $GPUS ]] || return 0
    [[ $HARDWARE != cpu ]] || usage_error "--gpus was given, and the hardware is cpu; drop it, or check --hardware"
    [[ $GPUS =~ ^[0-9]+(,[0-9]+)*$ && -z $(tr , '\n' <<<"$GPUS" | sort | uniq -d) ]] ||
        usage_error "--gpus is '$GPUS'; list each GPU once by its number, as in 0,1,2,3"
}

# Sets SHARES for two workers on this machine.
split_devices() {
    local all half
    if [[ $HARDWARE == cpu ]]; then
        all=$(probe cores)
        half=${OMP_NUM_THREADS:-$((all > 1 ? all / 2 : 1))}
        SHARES=("$half" "$half")
        return
    fi
    IFS=, read -ra all <<<"${GPUS:-$(probe gpus "$HARDWARE")}"
    half=$((${#all[@]} / 2))
    if ((half == 0)); then
        say "Both workers share GPU ${all[0]}"
        SHARES=("${all[0]}" "${all[0]}") SHARES_ONE_GPU=yes
        return
    fi
    [[ -z $GPUS ]] || ((${#all[@]} % 2 == 0)) || usage_error "--gpus $GPUS is for two workers; list an even number"
    local IFS=,
    SHARES=("${all[*]:0:half}" "${all[*]:half:half}")
}

# take_share SHARE: sets SHARE_VARIABLES and SHARE_FLAGS. An empty share is the whole machine.
take_share() {
    local commas=${1//[^,]/}
    SHARE_VARIABLES=() SHARE_FLAGS=()
    [[ -n $1 ]] || return 0
    case $HARDWARE in
        cpu) SHARE_VARIABLES=("OMP_NUM_THREADS=$1") ;;
        cuda) SHARE_VARIABLES=("CUDA_VISIBLE_DEVICES=$1") ;;
        *)
            SHARE_VARIABLES=("HIP_VISIBLE_DEVICES=$1")
            unset CUDA_VISIBLE_DEVICES # vLLM refuses to start if the two differ
            ;;
    esac
    [[ $ENGINE == vllm ]] || return 0
    if [[ -n $GPUS && -n $commas ]] && ! has_flag '--@(tensor|pipeline|data)-parallel-size|-@(tp|pp|dp)'; then
        SHARE_FLAGS=(--tensor-parallel-size $((${#commas} + 1)))
    elif [[ -n $SHARES_ONE_GPU ]] && ! has_flag --gpu-memory-utilization; then
        SHARE_FLAGS=(--gpu-memory-utilization 0.42)
    fi
}
