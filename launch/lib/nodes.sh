# shellcheck shell=bash disable=SC2034 # SERVER_HOST is for servers.sh
# The roles of a cluster that spans nodes: one head, and workers that join it.

check_role() {
    case $ROLE in
        '') refuse_given '--head|--interface|--rdma-devices' "is for a cluster of nodes; add --role head, prefill or decode" ;;
        head)
            refuse_given "!(--role|--interface|--hardware|--http-host|--http-port|--request-plane|--dry-run|$FRONTEND_OPTIONS)" \
                "is for --role prefill or decode; a head runs no model"
            [[ -n $INTERFACE ]] || usage_error "--role head needs --interface, this node's link to the workers' private network"
            ;;
        prefill | decode)
            refuse_given "--http-host|--http-port|$FRONTEND_OPTIONS" "is for --role head; a worker serves no HTTP"
            [[ -n $HEAD || (-n ${NATS_SERVER:-} && -n ${ETCD_ENDPOINTS:-}) ]] ||
                usage_error "--role $ROLE needs --head ADDRESS, or both NATS_SERVER and ETCD_ENDPOINTS"
            ;;
        *) usage_error "--role is '$ROLE'; use head, prefill or decode, or leave it out for one machine" ;;
    esac
    [[ -z $HEAD || $HEAD =~ ^[[:alnum:].-]+$ ]] ||
        usage_error "--head is '$HEAD'; give a host name or IPv4 address. For other ports, set NATS_SERVER and ETCD_ENDPOINTS instead"
    [[ -z $RDMA_DEVICES || $RDMA_DEVICES =~ ^[[:alnum:]_.-]+(,[[:alnum:]_.-]+)*$ ]] ||
        usage_error "--rdma-devices is '$RDMA_DEVICES'; list names from \`ibv_devices\`, as in mlx5_0,mlx5_1"
}

serve_head() {
    find_address
    export NATS_SERVER=${NATS_SERVER:-nats://$ADDRESS:4222} ETCD_ENDPOINTS=${ETCD_ENDPOINTS:-http://$ADDRESS:2379}
    probe shared-with "$ADDRESS"
    SERVER_HOST=$ADDRESS
    prepare_cluster
    say "Workers take no credentials, and nothing between nodes is encrypted: whoever reaches $INTERFACE can read prompts. That network must be private"
    start_front
    [[ -z $DRY_RUN ]] || return 0
    await listening "$(frontend_url)"
    local join="bash launch/${0##*/} --role prefill|decode --model MODEL"
    if [[ $NATS_SERVER == "nats://$ADDRESS:4222" && $ETCD_ENDPOINTS == "http://$ADDRESS:2379" ]]; then
        join+=" --head $ADDRESS"
    else
        join+=", with this node's NATS_SERVER and ETCD_ENDPOINTS"
    fi
    printf '\nThe head is up at %s, and serves once a decode worker joins. On each node, with the same credentials, run:\n\n%s\n\n' "$(frontend_url)" "$join"
    supervise
}

serve_worker_node() {
    [[ -z $HEAD ]] || export NATS_SERVER=nats://$HEAD:4222 ETCD_ENDPOINTS=http://$HEAD:2379
    find_address
    choose_network
    [[ -n $DRY_RUN ]] || probe head-answers
    set_up
    say "Joining as a $ROLE worker for $MODEL on $HARDWARE, from $ADDRESS on $INTERFACE. \`draftlane status\` on the head shows the pairing"
    begin_supervision
    start_worker "$ROLE worker" "$GPUS" --role "$ROLE" "${WORKER_FLAGS[@]}"
    supervise
}

# Sets INTERFACE and ADDRESS, where the other nodes reach this one.
find_address() {
    local link
    link=$(probe link "$ROLE" "$INTERFACE") || exit
    read -r INTERFACE ADDRESS <<<"$link"
    steer "DRAFTLANE_NODE_ADDRESS=$ADDRESS"
}

# Keeps the libraries under vLLM on the chosen links. Left alone they may take a public or a Docker one.
choose_network() {
    steer_by_default "GLOO_SOCKET_IFNAME=$INTERFACE"
    [[ $HARDWARE == cpu ]] || steer_by_default "NCCL_SOCKET_IFNAME=$INTERFACE"
    [[ $HARDWARE != mi3* ]] || steer_by_default "MORI_SOCKET_IFNAME=$INTERFACE"
    if [[ -n $RDMA_DEVICES ]]; then
        [[ -n $DRY_RUN ]] || probe has-rdma-devices "$RDMA_DEVICES"
        steer "UCX_NET_DEVICES=${RDMA_DEVICES//,/:1,}:1"
        [[ $HARDWARE != mi3* ]] || steer "MORI_RDMA_DEVICES=$RDMA_DEVICES"
    elif [[ $HARDWARE == cpu ]]; then # on a GPU this would hide the RDMA adapters that UCX finds by itself
        steer_by_default "UCX_NET_DEVICES=$INTERFACE"
    fi
}
