{{- range $lane := .Values.lanes }}
{{- range $role := hasKey $lane "decode" | ternary (list "prefill" "decode") (list "aggregated") }}
{{- $settings := mergeOverwrite (deepCopy $.Values.worker) (get $lane $role | default dict | deepCopy) }}
{{- $image := mergeOverwrite (deepCopy $.Values.image) (default dict $lane.image) }}
{{- if and $lane.image (not $lane.image.digest) (or $lane.image.tag $lane.image.repository) }}
  {{- $_ := unset $image "digest" }}
{{- end }}
{{- $group := dict "root" $ "component" "worker" "lane" $lane "role" $role "settings" $settings "image" $image }}
{{- $_ := set $group "where" (printf "Lane %q" $lane.name) }}
{{- $_ := set $group "args" (concat $.Values.worker.args (default list $lane.args) (dig $role "args" list $lane) | default list) }}
{{- $_ := set $group "secrets" (dict "HF_TOKEN" $.Values.secrets.hubToken) }}
{{- $isVllm := eq (default "vllm" $lane.framework) "vllm" }}
{{- $taken := dict "--lane" "name" "--role" "prefill` and `decode" "--weight" "weight" }}
{{- if $isVllm }}{{ $_ := set $taken "--speculate" "speculate" }}{{ end }}
{{- include "draftlane.checkGroup" (dict "where" $group.where "settings" $settings "args" $group.args "taken" $taken) }}
{{- if and $settings.kvOffloading.size (not $isVllm) }}
  {{- fail (printf "%s has kvOffloading, which only vLLM takes. Set its size to 0 there" $group.where) }}
{{- end }}
{{- if and (dig $role "kvOffloading" "existingClaim" "" $lane) (not $settings.kvOffloading.size) }}
  {{- fail (printf "%s has kvOffloading.existingClaim. Give it a size too" $group.where) }}
{{- end }}
{{- if ne $role "aggregated" }}{{ include "draftlane.addRdma" $group }}{{ end }}
{{- if $settings.gpus }}{{ include "draftlane.addDevices" (list $settings $.Values.gpuResource $settings.gpus) }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "draftlane.metadata" $group | nindent 2 }}
spec:
  {{- include "draftlane.deploymentSpec" $group | nindent 2 }}
      {{- if $group.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      initContainers:
        {{- include "draftlane.waitForServers" $group | nindent 8 }}
        {{- if not $isVllm }}
        {{- include "draftlane.engineSidecar" $group | nindent 8 }}
        {{- end }}
      containers:
        - name: worker
          {{- include "draftlane.container" $group | nindent 10 }}
          args:
            {{- include "draftlane.workerArgs" $group | nindent 12 }}
          {{- include "draftlane.env" $group | nindent 10 }}
          ports:
            - {name: probes, containerPort: {{ int $settings.probePort }}}
          {{- include "draftlane.probes" $group | nindent 10 }}
          resources: {{ $isVllm | ternary $settings.resources $settings.forwarderResources | toJson }}
          {{- include "draftlane.workerMounts" $group | nindent 10 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $settings.kvOffloading.size }}
        {{- /* Offloaded KV is in /dev/shm too, which then only the pod's memory limits. */}}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- with $settings.kvOffloading.existingClaim }}
        - {name: kv-offloading, persistentVolumeClaim: {claimName: {{ toJson . }}}}
        {{- end }}
        {{- else }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ toJson $settings.sharedMemory }}}}
        {{- end }}
        - name: cache
          {{- include "draftlane.cacheVolume" $ | nindent 10 }}
        {{- with $.Values.ngramState.existingClaim }}
        - {name: ngram-state, persistentVolumeClaim: {claimName: {{ toJson . }}}}
        {{- end }}
        {{- range $settings.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- include "draftlane.disruptionBudget" $group }}
{{- include "draftlane.autoscaler" $group }}
{{- end }}
{{- end }}
