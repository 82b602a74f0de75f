{{- /*
What the included NATS and etcd ask of their clients. An upgrade keeps those that the release has. A renderer
that cannot see the cluster makes new ones each time, and `immutable` stops them from locking running pods out.

etcd asks for a certificate, since a password would have to be set again whenever it starts without its data.
*/}}
{{- range $server := list "nats" "etcd" }}
{{- $settings := get $.Values $server }}
{{- if not (or $settings.externalUrls $settings.credentialsSecret) }}
{{- $name := printf "%s-%s" (include "draftlane.name" $) $server }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "draftlane.metadata" (dict "root" $ "component" $server) | nindent 2 }}
immutable: true
{{- with (lookup "v1" "Secret" $.Release.Namespace $name).data }}
data: {{ toJson . }}
{{- else }}
data:
  {{- if eq $server "nats" }}
  NATS_AUTH_TOKEN: {{ randAlphaNum 43 | b64enc }}
  {{- else }}
  {{- $days := 36500 }}
  {{- $authority := genCA (printf "%s-authority" $name) $days }}
  {{- $hosts := list $name (printf "%s.%s" $name $.Release.Namespace) (printf "%s.%s.svc" $name $.Release.Namespace) }}
  {{- $certificate := genSignedCert $name (list "127.0.0.1") $hosts $days $authority }}
  ETCD_AUTH_CA: {{ b64enc $authority.Cert }}
  ETCD_AUTH_CLIENT_CERT: {{ b64enc $certificate.Cert }}
  ETCD_AUTH_CLIENT_KEY: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
