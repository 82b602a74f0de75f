{{- $settings := .Values.etcd }}
{{- $group := dict "root" . "component" "etcd" "settings" $settings }}
{{- $service := printf "%s-etcd" (include "draftlane.name" .) }}
{{- if not $settings.externalUrls }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "draftlane.metadata" $group | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $service }}
  selector:
    matchLabels:
      {{- include "draftlane.selector" $group | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "draftlane.selector" $group | nindent 8 }}
    spec:
      {{- include "draftlane.placement" $group | nindent 6 }}
      securityContext: {fsGroup: 10001}
      containers:
        - name: etcd
          image: {{ include "draftlane.image" $settings.image }}
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://{{ $service }}:2379
            - --client-cert-auth
            - --trusted-ca-file=/credentials/ETCD_AUTH_CA
            - --cert-file=/credentials/ETCD_AUTH_CLIENT_CERT
            - --key-file=/credentials/ETCD_AUTH_CLIENT_KEY
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --auto-compaction-retention=1
          ports:
            - {name: etcd, containerPort: 2379}
          # A full etcd still answers reads, and must stay reachable to be repaired.
          readinessProbe:
            httpGet: {path: "/health?exclude=NOSPACE", port: 2381}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: 2381}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $settings.resources }}
          securityContext:
            {{- include "draftlane.serverSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: credentials, mountPath: /credentials, readOnly: true}
      volumes:
        - {name: credentials, secret: {secretName: {{ include "draftlane.credentials" $group | toJson }}}}
  {{- with $settings.persistence }}
  {{- if not .enabled }}
        - {name: data, emptyDir: {}}
  {{- else }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .storageClass }}
        storageClassName: {{ toJson . }}
        {{- end }}
        resources: {requests: {storage: {{ toJson .size }}}}
  {{- end }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "draftlane.metadata" $group | nindent 2 }}
spec:
  selector:
    {{- include "draftlane.selector" $group | nindent 4 }}
  ports:
    - {name: etcd, port: 2379}
{{- end }}
