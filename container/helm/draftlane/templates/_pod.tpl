{{/*
What frontends, routers and workers share. Each template takes a group: `root`, `component`, its `settings`,
and `where`, which names it in errors.
*/}}

{{/* The variables, as a map of name to source. A group's own `variables` and `secrets` add to them. */}}
{{- define "draftlane.env" -}}
{{- $values := .root.Values }}
{{- $name := include "draftlane.name" .root }}
{{- $texts := dict
  "NATS_SERVER" (join "," $values.nats.externalUrls | default (printf "nats://%s-nats:4222" $name))
  "ETCD_ENDPOINTS" (join "," $values.etcd.externalUrls | default (printf "https://%s-etcd:2379" $name))
  "DRAFTLANE_LOG" $values.log.level
  "DRAFTLANE_LOG_FORMAT" $values.log.format }}
{{- $secrets := dict "DRAFTLANE_METRICS_KEY" $values.secrets.metricsKey | merge (default dict .secrets) -}}
env:
  - name: DRAFTLANE_NODE_ADDRESS
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  - name: POD_UID
    valueFrom: {fieldRef: {fieldPath: metadata.uid}}
  {{- range $variable, $secret := $secrets }}
  {{- if $secret }}
  {{- if hasKey $.settings.env $variable }}
    {{- fail (printf "%s has %s in its env, and `secrets` sets that too. Drop one" $.where $variable) }}
  {{- end }}
  - name: {{ $variable }}
    valueFrom: {secretKeyRef: {{ toJson $secret }}}
  {{- end }}
  {{- end }}
  {{- range $variable, $text := mergeOverwrite $texts (default dict .variables) .settings.env }}
  - name: {{ toJson $variable }}
    value: {{ include "draftlane.text" $text }}
  {{- end }}
{{- $sources := .settings.envFrom }}
{{- $nats := include "draftlane.credentials" (dict "root" .root "component" "nats") }}
{{- $etcd := include "draftlane.credentials" (dict "root" .root "component" "etcd") }}
{{- range list $nats $etcd | compact | uniq }}
  {{- $sources = append $sources (dict "secretRef" (dict "name" .)) }}
{{- end }}
envFrom: {{ toJson $sources }}
{{- end }}

{{/* A frontend is ready only while some worker is, so its start is judged by `/live`. */}}
{{- define "draftlane.probes" -}}
startupProbe:
  httpGet: {path: {{ eq .component "worker" | ternary "/ready" "/live" }}, port: probes}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (add1 .settings.startupSeconds) 2 }}
readinessProbe:
  httpGet: {path: /ready, port: probes}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
livenessProbe:
  httpGet: {path: /live, port: probes}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* A Deployment's spec, up to the inside of its pod's spec. */}}
{{- define "draftlane.deploymentSpec" -}}
{{- $values := .root.Values }}
{{- $settings := .settings }}
{{- if not (dig "autoscaling" "enabled" false $settings) -}}
replicas: {{ int $settings.replicas }}
{{- end }}
# An old pod stays until the frontends have taken up the new one.
minReadySeconds: 5
progressDeadlineSeconds: {{ add $settings.startupSeconds 600 }}
strategy:
  type: RollingUpdate
  rollingUpdate: {{ toJson $settings.rollingUpdate }}
selector:
  matchLabels:
    {{- include "draftlane.selector" . | nindent 4 }}
template:
  metadata:
    labels:
      {{- include "draftlane.selector" . | nindent 6 }}
      {{- range $label, $text := $settings.podLabels }}
      {{ toJson $label }}: {{ toJson $text }}
      {{- end }}
    annotations: {{ toJson $settings.podAnnotations }}
  spec:
    {{- include "draftlane.placement" . | nindent 4 }}
    affinity: {{ toJson $settings.affinity }}
    priorityClassName: {{ toJson $settings.priorityClassName }}
    securityContext: {{ toJson $values.podSecurityContext }}
    terminationGracePeriodSeconds: {{ add $settings.drainSeconds (default 0 $settings.drainDelaySeconds) }}
    # Process 1 would ignore a SIGTERM that comes while it starts, and would have to reap the engine's children.
    shareProcessNamespace: true
{{- end }}

{{/* Also for NATS and etcd. Service links would set variables such as VLLM_PORT. */}}
{{- define "draftlane.placement" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
nodeSelector: {{ toJson .settings.nodeSelector }}
tolerations: {{ toJson .settings.tolerations }}
{{- end }}

{{/* A container's keys that do not depend on what it runs. It also takes `image`. */}}
{{- define "draftlane.container" -}}
image: {{ include "draftlane.image" .image }}
imagePullPolicy: {{ .image.pullPolicy }}
securityContext: {{ default .root.Values.securityContext .securityContext | toJson }}
{{- end }}

{{/* An init container. A component exits if a server is away when it starts, as on a first install. */}}
{{- define "draftlane.waitForServers" -}}
{{- $name := include "draftlane.name" .root }}
{{- $servers := list }}
{{- if not .root.Values.nats.externalUrls }}{{ $servers = append $servers (printf "%s-nats/4222" $name) }}{{ end }}
{{- if not .root.Values.etcd.externalUrls }}{{ $servers = append $servers (printf "%s-etcd/2379" $name) }}{{ end }}
{{- if $servers -}}
- name: wait-for-servers
  {{- include "draftlane.container" . | nindent 2 }}
  command:
    - bash
    - -c
    - for server; do until timeout 3 bash -c "true </dev/tcp/$server"; do sleep 1; done; done
    - wait-for-servers
  args: {{ toJson $servers }}
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {cpu: 100m, memory: 64Mi}
{{- end }}
{{- end }}

{{- define "draftlane.disruptionBudget" -}}
{{- with .root.Values.podDisruptionBudget }}
{{- if .enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "draftlane.metadata" $ | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "draftlane.selector" $ | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}

{{/* The included NATS and etcd need no privileges, whatever Draftlane's pods are given. */}}
{{- define "draftlane.serverSecurity" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}
