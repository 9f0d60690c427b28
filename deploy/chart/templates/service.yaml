apiVersion: v1
kind: Service
metadata:
  {{- include "e2b-compat.metadata" (list . "front") | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector:
    {{- include "e2b-compat.selector" (list . "front") | nindent 4 }}
  ports:
    - {name: https, port: {{ .Values.service.port }}, targetPort: https}
{{- with .Values.serviceMonitor }}
{{- if .enabled }}
{{- $secret := required "Set serviceMonitor.existingSecret to a Secret with the token that `e2b-compat keys metrics` prints" .existingSecret }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "e2b-compat.metadata" (list $ "front") | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "e2b-compat.selector" (list $ "front") | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      path: /metrics
      interval: {{ quote .interval }}
      authorization:
        credentials: {name: {{ quote $secret }}, key: token}
      tlsConfig:
        serverName: {{ include "e2b-compat.host" $ }}
        {{- if or .privateCA (not $.Values.tls.existingSecret) }}
        ca:
          secret: {name: {{ quote $secret }}, key: ca.crt}
        {{- end }}
{{- end }}
{{- end }}
