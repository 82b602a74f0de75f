{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "draftlane.metadata" (dict "root" $ "component" "network") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "draftlane.releaseLabels" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # KV transfers take any port, and ask for no credentials.
    - from:
        - podSelector:
            matchLabels:
              {{- include "draftlane.releaseLabels" $ | nindent 14 }}
        {{- range .peers }}
        - {{ toJson . }}
        {{- end }}
    # Only frontends have a port of this name.
    - ports: [{port: http}]
      {{- with .clients }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: probes}]
      from: {{ default (list (dict "namespaceSelector" dict)) .monitoring | toJson }}
{{- end }}
{{- end }}
