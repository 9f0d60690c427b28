{{- if eq (empty .Values.database.url) (empty .Values.database.existingSecret) }}
{{- fail "Set one of database.url and database.existingSecret" }}
{{- end }}
{{- with .Values.database.url }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "e2b-compat.metadata" (list $ "database") | nindent 2 }}
data:
  {{ quote $.Values.database.key }}: {{ b64enc . }}
{{- end }}
{{- if not .Values.clusterKey.existingSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (printf "%s-key" (include "e2b-compat.name" .)) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "e2b-compat.metadata" (list . "key") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
# A tool that renders a new key must fail, and not lock the cluster out of its database.
immutable: true
data:
  {{ quote .Values.clusterKey.key }}: {{ dig "data" .Values.clusterKey.key (randAlphaNum 48 | b64enc) $kept }}
{{- end }}
