# docs/kubernetes.md is the guide. Text in `args` and `env` reaches the program as written.

# Build it with `container/build.sh --target runtime`, and push it where your nodes can pull it.
image:
  repository: draftlane
  tag: latest-vllm-rocm-runtime
  pullPolicy: IfNotPresent
# Names of Secrets.
imagePullSecrets: []

# A lane is the workers of one model that can stand in for each other. It is aggregated, or has both
# `prefill` and `decode`. Each of those three takes the keys of `worker` below, and overrides them.
lanes:
  - name: main
    model: Qwen/Qwen3-8B
    # servedModelName: qwen     # what clients ask for; default: the model
    # speculate: ngram          # as --speculate; default: Draftlane chooses
    # weight: 5%                # its first share of requests; later, use `draftlane policy`
    # args: [--max-model-len, 32768]
    # ngramState: false         # leaves this lane out of `ngramState` below
    # image: {tag: canary}
    # framework: vllm           # or sglang or trtllm, which need an image of their own
    # engineArgs: [--speculative-algorithm, NGRAM]   # for those two; `args` stay those of `draftlane worker`
    # aggregated: {replicas: 2}
    # prefill: {replicas: 1, gpus: 8}
    # decode: {replicas: 2, gpus: 8}

# amd.com/gpu, or nvidia.com/gpu.
gpuResource: amd.com/gpu

worker:
  replicas: 1
  # Also the tensor parallelism, unless `args` set a parallelism. 0 runs on the CPU.
  gpus: 1
  # These follow the lane's.
  args: []
  env: {}
  envFrom: []
  resources:
    requests: {cpu: 4, memory: 16Gi}
  # With another `framework`, the engine's sidecar gets `resources`, and Draftlane's worker beside it gets these.
  forwarderResources:
    requests: {cpu: 1, memory: 512Mi}
  sharedMemory: 16Gi
  # Keeps this many GiB of evicted KV in the pod's memory, so add them to `resources`. With a claim, also on that disk.
  kvOffloading: {size: 0, existingClaim: ""}
  probePort: 9090
  # How long a worker may take to download and load its model, and to finish its requests when it stops.
  startupSeconds: 3600
  drainSeconds: 300
  # A surge needs spare GPUs. With none, swap the two numbers.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # Adds workers while more than `waitingRequests` wait at each. It needs a metrics adapter.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    waitingRequests: 4
    metric: draftlane_pod_requests_waiting
    # Also keep as many as the lane's targets call for. Set those with `draftlane policy --ttft --tpot`.
    followPlan: false
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  volumes: []
  volumeMounts: []

frontend:
  replicas: 2
  port: 8000
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  args: []
  env: {}
  envFrom: []
  # vLLM's API server holds 1 GB, and more while it starts. Multiply these by any --api-server-count in `args`.
  resources:
    requests: {cpu: 1, memory: 2Gi}
  probePort: 9090
  startupSeconds: 300
  # A stopping frontend takes new requests for `drainDelaySeconds`, while the cluster stops sending them.
  drainDelaySeconds: 10
  drainSeconds: 300
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  nodeSelector: {}
  # By default frontends prefer different nodes.
  affinity: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  volumes: []
  volumeMounts: []

# Frontends choose lanes by themselves while there is no router.
router:
  replicas: 1
  env: {}
  envFrom: []
  resources:
    requests: {cpu: 200m, memory: 128Mi}
  probePort: 9090
  startupSeconds: 120
  drainSeconds: 10
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  volumes: []
  volumeMounts: []

# Each is an entry in a Secret that you made, as in {name: my-keys, key: api-key}. Pods read them when they start.
secrets:
  apiKey: {}
  # A file that maps teams' names to their keys, for --api-keys-file.
  apiKeysFile: {}
  # Without it nobody can change policy.
  adminKey: {}
  # With it, /metrics on the probe ports asks for this key, and the PodMonitor sends it.
  metricsKey: {}
  hubToken: {}

# Where workers keep models and compiled kernels. Set one. With none, every pod downloads its model again.
modelCache:
  # It needs the access mode ReadWriteMany, unless all workers share a node.
  existingClaim: ""
  # A folder on each node that the pods' user may write to.
  hostPath: ""
  # Makes a ReadWriteMany claim of this size, which outlasts the release.
  size: ""
  storageClass: ""

# Keeps the n-gram drafter's memory across restarts, as --ngram-state does. That memory holds users' answers.
ngramState:
  enabled: false
  # A ReadWriteMany claim; default: a folder in the model cache.
  existingClaim: ""

# For the KV cache's way from prefill to decode workers. Aggregated workers ignore it.
rdma:
  # What your device plugin calls the adapters, such as rdma/hca.
  resource: ""
  count: 1
  # Names from `ibv_devices`; default: the connector chooses.
  devices: []
  # Multus networks to attach.
  networks: []
  # Workers on one node then need different values of `probePort`, and `networkPolicy.peers` must name the nodes.
  hostNetwork: false

# The included servers have one replica each. The chart makes their credentials, unless you name a Secret.
nats:
  # Set this to use your own, as in [nats://nats.infra:4222].
  externalUrls: []
  # A Secret with NATS_AUTH_TOKEN. Your own server may take NATS_AUTH_USERNAME and NATS_AUTH_PASSWORD instead.
  credentialsSecret: ""
  image: {repository: docker.io/library/nats, tag: 2.11.4}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []

etcd:
  # Set this to use your own, as in [http://etcd.infra:2379].
  externalUrls: []
  # A Secret with ETCD_AUTH_CA, ETCD_AUTH_CLIENT_CERT and ETCD_AUTH_CLIENT_KEY. The included etcd serves with the
  # same certificate, so that must name its Service. Your own may take ETCD_AUTH_USERNAME and ETCD_AUTH_PASSWORD instead.
  credentialsSecret: ""
  image: {repository: quay.io/coreos/etcd, tag: v3.6.1}
  # Policy is stored here. Without a volume it is lost with the pod.
  persistence: {enabled: true, size: 4Gi, storageClass: ""}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

log:
  level: info
  format: json

# For Draftlane's own pods. AMD's device files may need the host's `render` and `video` in supplementalGroups.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# One for the frontends, and one for each group of workers.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# The release's pods reach each other on any port. The lists below are in the form of a policy's `from`.
networkPolicy:
  enabled: true
  # Who may reach the API; default: anyone.
  clients: []
  # Who may reach the probe ports; default: any pod.
  monitoring: []
  # Who else may reach everything, such as [{ipBlock: {cidr: 10.0.0.0/24}}] for workers outside the pod network.
  peers: []

# It needs the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
