{{/* Parts of a group of workers. Besides what any group has, it has `lane`, `role` and `args`. */}}

{{- define "draftlane.workerArgs" -}}
{{- $lane := .lane -}}
- draftlane
- worker
- {{ include "draftlane.text" $lane.model }}
- --probe-port={{ int .settings.probePort }}
{{- if ne .role "aggregated" }}
- --role={{ .role }}
{{- end }}
- --lane={{ $lane.name }}
{{- if and (hasKey $lane "weight") (ne .role "prefill") }}
- --weight={{ kindIs "string" $lane.weight | ternary $lane.weight (toJson $lane.weight) }}
{{- end }}
{{- with $lane.servedModelName }}
- {{ print "--served-model-name=" . | include "draftlane.text" }}
{{- end }}
{{- if hasKey $lane "speculate" }}
{{- /* YAML reads off as false. */}}
- {{ default "off" $lane.speculate | print "--speculate=" | include "draftlane.text" }}
{{- end }}
{{- if eq (default "vllm" $lane.framework) "vllm" }}
{{- if include "draftlane.keepsNgramState" . }}
- --ngram-state={{ .root.Values.ngramState.existingClaim | empty | ternary "/cache/ngram-state" "/ngram-state" }}/{{ include "draftlane.name" .root }}
{{- end }}
{{- if .settings.kvOffloading.size }}
- --kv-offloading-size={{ toJson .settings.kvOffloading.size }}
{{- if .settings.kvOffloading.existingClaim }}
- --kv-offloading-dir=/kv-offloading
{{- end }}
{{- end }}
{{- include "draftlane.engineArgs" (dict "gpus" .settings.gpus "args" .args) }}
{{- else }}
- --engine=dynamo
- --endpoint-timeout=0
- --endpoint={{ include "draftlane.engineEndpoint" . }}
{{- include "draftlane.args" .args }}
{{- end }}
{{- end }}

{{/* Not empty if the group may run the n-gram drafter. A worker that cannot would refuse the flag. */}}
{{- define "draftlane.keepsNgramState" -}}
{{- $method := hasKey .lane "speculate" | ternary (default "off" .lane.speculate) "auto" }}
{{- $drafts := and (ne .role "prefill") (not (has $method (list "off" "suffix"))) }}
{{- $isOwnChoice := include "draftlane.flagsIn" .args | regexMatch " (--no-mix-ngram|--ngram-state|--speculative-config\\S*|-sc\\S*) " }}
{{- if and .root.Values.ngramState.enabled $drafts (not $isOwnChoice) (dig "ngramState" true .lane) }}true{{ end }}
{{- end }}

{{/* It takes `gpus` and `args`. The three engines spell tensor parallelism alike. */}}
{{- define "draftlane.engineArgs" -}}
{{- $parallelism := " (--(tensor|pipeline|data)-parallel-size|--(tp|pp|dp)(-size)?|-(tp|pp|dp)|--config) " }}
{{- if and (gt (int .gpus) 1) (not (include "draftlane.flagsIn" .args | regexMatch $parallelism)) }}
- --tensor-parallel-size={{ int .gpus }}
{{- end }}
{{- include "draftlane.args" .args }}
{{- end }}

{{- define "draftlane.engineEndpoint" -}}
dyn://pod-$(POD_UID).backend.generate
{{- end }}

{{/* Upstream Dynamo's worker for another engine. As a sidecar it stops only after our worker has drained. */}}
{{- define "draftlane.engineSidecar" -}}
- name: engine
  restartPolicy: Always
  {{- include "draftlane.container" . | nindent 2 }}
  command: [python3, -m, dynamo.{{ .lane.framework }}]
  args:
    - {{ print "--model-path=" .lane.model | include "draftlane.text" }}
    - --endpoint={{ include "draftlane.engineEndpoint" . }}
    - --event-plane=nats
    - --request-plane=tcp
    {{- if eq .lane.framework "sglang" }}
    - --page-size=16
    - '--kv-events-config={"publisher": "zmq", "endpoint": "tcp://*:5557"}'
    {{- else }}
    - --publish-kv-events
    - --publish-metrics
    - --guided-decoding-backend=xgrammar
    {{- end }}
    {{- include "draftlane.engineArgs" (dict "gpus" .settings.gpus "args" (default list .lane.engineArgs)) | indent 4 }}
  {{- $variables := dict "DYN_LOGGING_JSONL" (eq .root.Values.log.format "json" | ternary "1" "0") }}
  {{- include "draftlane.env" (set (omit . "variables") "variables" $variables) | nindent 2 }}
  resources: {{ toJson .settings.resources }}
  {{- include "draftlane.workerMounts" . | nindent 2 }}
{{- end }}

{{- define "draftlane.workerMounts" -}}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  - {name: cache, mountPath: /cache}
  {{- if .root.Values.ngramState.existingClaim }}
  - {name: ngram-state, mountPath: /ngram-state}
  {{- end }}
  {{- if and .settings.kvOffloading.size .settings.kvOffloading.existingClaim }}
  - {name: kv-offloading, mountPath: /kv-offloading}
  {{- end }}
  {{- range .settings.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "draftlane.cacheVolume" -}}
{{- $cache := .Values.modelCache }}
{{- if $cache.existingClaim -}}
persistentVolumeClaim: {claimName: {{ toJson $cache.existingClaim }}}
{{- else if $cache.size -}}
persistentVolumeClaim: {claimName: {{ include "draftlane.name" . }}-model-cache}
{{- else if $cache.hostPath -}}
hostPath: {path: {{ toJson $cache.hostPath }}, type: Directory}
{{- else -}}
emptyDir: {}
{{- end }}
{{- end }}

{{/* Takes a list of settings, the name of a device plugin's resource, and a count. It changes the settings. */}}
{{- define "draftlane.addDevices" -}}
{{- $limits := dict (index . 1) (index . 2 | int) }}
{{- $_ := mergeOverwrite (first .) (dict "resources" (dict "limits" $limits)) }}
{{- end }}

{{/* Changes the group, so that its pods can use RDMA. */}}
{{- define "draftlane.addRdma" -}}
{{- $rdma := .root.Values.rdma }}
{{- $_ := set . "hostNetwork" $rdma.hostNetwork }}
{{- if $rdma.resource }}
  {{- include "draftlane.addDevices" (list .settings $rdma.resource $rdma.count) }}
  {{- $context := deepCopy .root.Values.securityContext }}
  {{- $added := append (dig "capabilities" "add" list $context) "IPC_LOCK" | uniq }}
  {{- $_ := set . "securityContext" (mergeOverwrite $context (dict "capabilities" (dict "add" $added))) }}
{{- end }}
{{- with $rdma.devices }}
  {{- $_ := set $ "variables" (dict "UCX_NET_DEVICES" (printf "%s:1" (join ":1," .)) "MORI_RDMA_DEVICES" (join "," .)) }}
{{- end }}
{{- with $rdma.networks }}
  {{- $_ := set $.settings.podAnnotations "k8s.v1.cni.cncf.io/networks" (join "," .) }}
{{- end }}
{{- end }}

{{- define "draftlane.autoscaler" -}}
{{- with .settings.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
  {{- fail (printf "%s has autoscaling.minReplicas above maxReplicas" $.where) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "draftlane.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ (include "draftlane.metadata" $ | fromYaml).name }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ toJson .metric }}}
        target: {type: AverageValue, averageValue: {{ toJson .waitingRequests | quote }}}
    {{- if .followPlan }}
    - type: External
      external:
        metric:
          name: draftlane_desired_workers
          selector:
            matchLabels: {lane: {{ toJson $.lane.name }}, role: {{ eq $.role "aggregated" | ternary "agg" $.role }}}
        target: {type: AverageValue, averageValue: "1"}
    {{- end }}
  # A worker takes minutes to start, and an empty queue does not show that one fewer would do.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Percent, value: 100, periodSeconds: 300}]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
{{- end }}
{{- end }}
{{- end }}
