{{/* What every object's name begins with. It is short enough for a StatefulSet. */}}
{{- define "draftlane.name" -}}
{{- $name := replace "." "-" .Release.Name }}
{{- if not (contains "draftlane" $name) }}{{ $name = printf "%s-draftlane" $name }}{{ end }}
{{- if gt (len $name) 40 }}{{ $name = printf "%s-%s" (trunc 31 $name) (sha256sum $name | trunc 8) }}{{ end }}
{{- $name }}
{{- end }}

{{/* Selects all of the release's pods. */}}
{{- define "draftlane.releaseLabels" -}}
app.kubernetes.io/name: draftlane
app.kubernetes.io/instance: {{ toJson .Release.Name }}
{{- end }}

{{/* Selects one group of pods. It takes `root`, `component`, and for workers `lane` and `role`. */}}
{{- define "draftlane.selector" -}}
{{ include "draftlane.releaseLabels" .root }}
app.kubernetes.io/component: {{ .component }}
{{- if .lane }}
draftlane/lane: {{ toJson .lane.name }}
draftlane/role: {{ .role }}
{{- end }}
{{- end }}

{{/* The name and labels of an object that belongs to such a group. */}}
{{- define "draftlane.metadata" -}}
{{- $suffix := .component }}
{{- if .lane }}{{ $suffix = printf "%s-%s" .lane.name .role }}{{ end -}}
name: {{ include "draftlane.name" .root }}-{{ $suffix }}
namespace: {{ toJson .root.Release.Namespace }}
labels:
  {{- include "draftlane.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ toJson .root.Chart.AppVersion }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  helm.sh/chart: {{ .root.Chart.Name }}-{{ replace "+" "_" .root.Chart.Version }}
{{- end }}

{{/* The Secret that opens a server. It takes `root` and `component`. An external server may have none. */}}
{{- define "draftlane.credentials" -}}
{{- $settings := get .root.Values .component }}
{{- if or $settings.credentialsSecret $settings.externalUrls }}{{ $settings.credentialsSecret }}
{{- else }}{{ include "draftlane.name" .root }}-{{ .component }}
{{- end }}
{{- end }}

{{- define "draftlane.image" -}}
{{- if .digest }}{{ printf "%s@%s" .repository .digest | toJson }}
{{- else }}{{ printf "%s:%s" .repository .tag | toJson }}
{{- end }}
{{- end }}
