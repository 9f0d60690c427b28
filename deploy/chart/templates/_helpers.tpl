{{- define "e2b-compat.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 55 | trimSuffix "-" -}}
{{- end }}

{{/* These two take a list: the context, and a component. */}}
{{- define "e2b-compat.selector" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "e2b-compat.metadata" -}}
name: {{ include "e2b-compat.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "e2b-compat.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "e2b-compat.host" -}}
api.{{ .Values.domain | lower | splitList ":" | first }}
{{- end }}

{{- define "e2b-compat.image" -}}
{{- $repository := required "Set image.repository to where you pushed the image of deploy/Containerfile" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"") | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "e2b-compat.pod" -}}
# A Service's variables could be mistaken for settings.
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "e2b-compat.unprivileged" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes a list: the context, and a role's values. The role's own variables may follow. */}}
{{- define "e2b-compat.environment" -}}
{{- $ := first . }}
{{- $role := last . }}
{{- with $.Values.objectStore.existingSecret -}}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{ end -}}
env:
  - name: E2B_COMPAT_DOMAIN
    {{- $domain := required "Set domain to what clients will use as E2B_DOMAIN, such as sandbox.example.com" $.Values.domain }}
    {{- /* Without a port, a front would add the one that it listens on. */}}
    value: {{ contains ":" $domain | ternary $domain (printf "%s:443" $domain) | quote }}
  - name: E2B_COMPAT_DATABASE
    valueFrom:
      secretKeyRef:
        name: {{ $.Values.database.existingSecret | default (printf "%s-database" (include "e2b-compat.name" $)) | quote }}
        key: {{ quote $.Values.database.key }}
  - name: E2B_COMPAT_OBJECT_STORE
    value: {{ required "Set objectStore.url, such as s3://BUCKET/PREFIX" $.Values.objectStore.url | quote }}
  - {name: E2B_COMPAT_CLUSTER_KEY, value: /etc/e2b-compat/cluster/key}
  {{- with $.Values.objectStore.endpoint }}
  - {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
  {{- end }}
  {{- with $.Values.objectStore.region }}
  - {name: AWS_REGION, value: {{ quote . }}}
  {{- end }}
  {{- $taken := list "domain" "database" "object_store" "cluster_key" "data_dir" "listen" "tls_cert" "tls_key" "node_name" "node_listen" "node_address" }}
  {{- range $name, $value := mergeOverwrite (deepCopy $.Values.settings) $role.settings }}
  {{- if has $name $taken }}
  {{- fail (printf "Remove %s from the settings: the chart sets it from its own values" $name) }}
  {{- end }}
  - name: E2B_COMPAT_{{ upper $name }}
    {{- if kindIs "slice" $value }}
    value: {{ join "," $value | default "," | quote }}
    {{- else }}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
    {{- end }}
  {{- end }}
  {{- with $role.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "e2b-compat.keyVolume" -}}
- name: cluster-key
  secret:
    secretName: {{ .Values.clusterKey.existingSecret | default (printf "%s-key" (include "e2b-compat.name" .)) | quote }}
    items: [{key: {{ quote .Values.clusterKey.key }}, path: key}]
    defaultMode: 0440
{{- end }}
