{{- $settings := .Values.nats }}
{{- $group := dict "root" . "component" "nats" "settings" $settings }}
{{- if not $settings.externalUrls }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "draftlane.metadata" $group | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each have a part of the components.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "draftlane.selector" $group | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "draftlane.selector" $group | nindent 8 }}
    spec:
      {{- include "draftlane.placement" $group | nindent 6 }}
      containers:
        - name: nats
          image: {{ include "draftlane.image" $settings.image }}
          args: [--port=4222, --http_port=8222, --config=/config/nats.conf]
          env:
            - name: NATS_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "draftlane.credentials" $group | toJson }}, key: NATS_AUTH_TOKEN}
            # NATS parses a variable's value, and would read a token that begins with a digit as a number.
            - {name: QUOTED_TOKEN, value: "'$(NATS_AUTH_TOKEN)'"}
          ports:
            - {name: nats, containerPort: 4222}
          readinessProbe:
            httpGet: {path: /healthz, port: 8222}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8222}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $settings.resources }}
          securityContext:
            {{- include "draftlane.serverSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - {name: config, configMap: {name: {{ include "draftlane.name" . }}-nats}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "draftlane.metadata" $group | nindent 2 }}
data:
  nats.conf: |
    authorization {
      token: $QUOTED_TOKEN
    }
---
apiVersion: v1
kind: Service
metadata:
  {{- include "draftlane.metadata" $group | nindent 2 }}
spec:
  selector:
    {{- include "draftlane.selector" $group | nindent 4 }}
  ports:
    - {name: nats, port: 4222}
{{- end }}
