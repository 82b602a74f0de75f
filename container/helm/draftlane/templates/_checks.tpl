{{/* What values.schema.json cannot check, or could not explain. */}}
{{- define "draftlane.check" -}}
{{- $values := .Values }}

{{- $seen := dict }}
{{- range $values.lanes }}
  {{- $where := printf "Lane %q" .name }}
  {{- if not (regexMatch "^[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?$" .name) }}
    {{- fail (printf "%s: use up to 40 lower-case letters, digits and inner hyphens, since pods take its name" $where) }}
  {{- end }}
  {{- if has .name (include "draftlane.reservedLaneNames" . | fromYamlArray) }}
    {{- fail (printf "%s: requests use that word for a kind of lane. Choose another name" $where) }}
  {{- end }}
  {{- if hasKey $seen .name }}
    {{- fail (printf "Two lanes are named %q. Give each its own name" .name) }}
  {{- end }}
  {{- $_ := set $seen .name true }}
  {{- $isSplit := or (hasKey . "prefill") (hasKey . "decode") }}
  {{- if and $isSplit (hasKey . "aggregated") }}
    {{- fail (printf "%s is both aggregated and split. Keep `aggregated`, or `prefill` and `decode`" $where) }}
  {{- end }}
  {{- if ne (hasKey . "prefill") (hasKey . "decode") }}
    {{- fail (printf "%s needs both `prefill` and `decode`, or neither" $where) }}
  {{- end }}
  {{- if ne (default "vllm" .framework) "vllm" }}
    {{- if $isSplit }}
      {{- fail (printf "%s runs %s, and only a vllm lane can have `prefill` and `decode`" $where .framework) }}
    {{- end }}
    {{- if hasKey . "speculate" }}
      {{- fail (printf "%s runs %s. Replace `speculate` with that engine's own flags in `engineArgs`" $where .framework) }}
    {{- end }}
    {{- include "draftlane.checkWords" (dict "where" $where "words" (default list .engineArgs)) }}
    {{- if and (not .image) (contains "-vllm-" $values.image.tag) }}
      {{- fail (printf "%s runs %s, and its image is vLLM's. Build one with that --framework, and set its `image`" $where .framework) }}
    {{- end }}
  {{- else if hasKey . "engineArgs" }}
    {{- fail (printf "%s runs vllm, whose flags go in `args`. Move `engineArgs` there, or set `framework`" $where) }}
  {{- end }}
{{- end }}

{{- range $use, $secret := $values.secrets }}
  {{- if and $secret (not (and $secret.name $secret.key)) }}
    {{- fail (printf "secrets.%s needs the `name` of a Secret, and the `key` of the entry in it" $use) }}
  {{- end }}
{{- end }}

{{- range $name := list "nats" "etcd" }}
  {{- $server := get $values $name }}
  {{- if contains "@" (join "," $server.externalUrls) }}
    {{- fail (printf "%[1]s.externalUrls holds credentials. Put them in a Secret, and set %[1]s.credentialsSecret" $name) }}
  {{- end }}
{{- end }}

{{- $cache := $values.modelCache }}
{{- if gt (list $cache.existingClaim $cache.hostPath $cache.size | compact | len) 1 }}
  {{- fail "modelCache takes only one of existingClaim, hostPath and size" }}
{{- end }}
{{- if and $cache.storageClass (not $cache.size) }}
  {{- fail "modelCache.storageClass is for the claim that the chart makes. Set modelCache.size too" }}
{{- end }}
{{- if and $values.ngramState.enabled (not (or $values.ngramState.existingClaim $cache.existingClaim $cache.hostPath $cache.size)) }}
  {{- fail "ngramState needs a volume that outlasts a pod. Set ngramState.existingClaim, or a modelCache" }}
{{- end }}
{{- if and $values.ngramState.existingClaim (not $values.ngramState.enabled) }}
  {{- fail "ngramState.existingClaim has no use yet. Set ngramState.enabled too" }}
{{- end }}
{{- if and $values.rdma.hostNetwork $values.networkPolicy.enabled (not $values.networkPolicy.peers) }}
  {{- fail "With rdma.hostNetwork, workers have their nodes' addresses. Add those to networkPolicy.peers" }}
{{- end }}
{{- if eq (int $values.frontend.port) (int $values.frontend.probePort) }}
  {{- fail "frontend.port and frontend.probePort are the same. Change one" }}
{{- end }}
{{- end }}

{{/* Checks the settings of one group of pods. It takes `where`, `settings`, `args`, and the flags that are `taken`. */}}
{{- define "draftlane.checkGroup" -}}
{{- $flags := include "draftlane.flagsIn" .args }}
{{- $taken := dict "--probe-port" "probePort" "--hf-token" "secrets.hubToken" | merge .taken }}
{{- range $flag, $value := $taken }}
  {{- if contains (printf " %s " $flag) $flags }}
    {{- fail (printf "%s has %s in its args. Set `%s` instead" $.where $flag $value) }}
  {{- end }}
{{- end }}
{{- include "draftlane.checkWords" (dict "where" .where "words" .args) }}
{{- range $variable, $value := .settings.env }}
  {{- if kindIs "bool" $value }}
    {{- fail (printf "%s has %s in its env with a value that YAML reads as %v. Put it in quotes" $.where $variable $value) }}
  {{- end }}
{{- end }}
{{- range $label, $_ := .settings.podLabels }}
  {{- if regexMatch "^(app.kubernetes.io/(name|instance|component)|draftlane/.*)$" $label }}
    {{- fail (printf "%s has %s in its podLabels. The chart selects pods by that label" $.where $label) }}
  {{- end }}
{{- end }}
{{- $update := .settings.rollingUpdate }}
{{- if regexMatch "^0%?,0%?$" (printf "%v,%v" $update.maxSurge $update.maxUnavailable) }}
  {{- fail (printf "%s could never be updated. Raise maxSurge or maxUnavailable in its rollingUpdate" .where) }}
{{- end }}
{{- end }}

{{/* Checks a list of arguments. It takes `where` and `words`. */}}
{{- define "draftlane.checkWords" -}}
{{- range .words }}
  {{- if kindIs "bool" . }}
    {{- fail (printf "%s has a word in its args that YAML reads as %v, such as on, off or no. Put it in quotes" $.where .) }}
  {{- end }}
  {{- if and (kindIs "string" .) (regexMatch "^--?[a-zA-Z][\\w.-]*\\s" .) }}
    {{- fail (printf "%s has a flag and more in one of its args (%s...). Give each word as an item" $.where (regexFind "^\\S+" .)) }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "draftlane.reservedLaneNames" -}}
[plain, ngram, suffix, mtp, eagle3, dflash, dspark, draft]
{{- end }}
