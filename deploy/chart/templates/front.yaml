{{- $front := .Values.front }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "e2b-compat.metadata" (list . "front") | nindent 2 }}
spec:
  replicas: {{ $front.replicas }}
  selector:
    matchLabels:
      {{- include "e2b-compat.selector" (list . "front") | nindent 6 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      labels:
        {{- include "e2b-compat.selector" (list . "front") | nindent 8 }}
      annotations:
        e2b-compat/database: {{ sha256sum .Values.database.url | trunc 8 | quote }}
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: data,temporary
        {{- with $front.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "e2b-compat.pod" . | nindent 6 }}
      serviceAccountName: {{ include "e2b-compat.name" . }}-front
      automountServiceAccountToken: false
      priorityClassName: {{ quote $front.priorityClassName }}
      nodeSelector: {{ toJson $front.nodeSelector }}
      tolerations: {{ toJson $front.tolerations }}
      affinity: {{ toJson $front.affinity }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "e2b-compat.selector" (list $ "front") | nindent 14 }}
        {{- end }}
      securityContext: {fsGroup: 10001}
      # After the delay, requests have 20 s to finish.
      terminationGracePeriodSeconds: {{ add $front.stopDelaySeconds 30 }}
      containers:
        - name: front
          {{- include "e2b-compat.image" . | nindent 10 }}
          args: [front]
          {{- include "e2b-compat.environment" (list . $front) | nindent 10 }}
            - {name: E2B_COMPAT_LISTEN, value: "0.0.0.0:8443"}
            {{- if .Values.tls.existingSecret }}
            - {name: E2B_COMPAT_TLS_CERT, value: /etc/e2b-compat/tls/tls.crt}
            - {name: E2B_COMPAT_TLS_KEY, value: /etc/e2b-compat/tls/tls.key}
            {{- end }}
          ports:
            - {name: https, containerPort: 8443}
          # At its start it waits for the database. Later outages do not fail these.
          {{- range $probe, $pace := dict "startup" (list 2 300) "readiness" (list 5 3) "liveness" (list 10 6) }}
          {{ $probe }}Probe:
            httpGet: {scheme: HTTPS, port: https, path: /health}
            timeoutSeconds: 5
            periodSeconds: {{ first $pace }}
            failureThreshold: {{ last $pace }}
          {{- end }}
          lifecycle:
            preStop: {sleep: {seconds: {{ $front.stopDelaySeconds }}}}
          resources: {{ toJson $front.resources }}
          securityContext:
            {{- include "e2b-compat.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /var/lib/e2b-compat}
            - {name: temporary, mountPath: /tmp}
            - {name: cluster-key, mountPath: /etc/e2b-compat/cluster, readOnly: true}
            {{- if .Values.tls.existingSecret }}
            - {name: tls, mountPath: /etc/e2b-compat/tls, readOnly: true}
            {{- end }}
            {{- with $front.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: temporary, emptyDir: {}}
        {{- include "e2b-compat.keyVolume" . | nindent 8 }}
        {{- with .Values.tls.existingSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- with $front.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "e2b-compat.metadata" (list . "front") | nindent 2 }}
spec:
  maxUnavailable: {{ $front.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "e2b-compat.selector" (list . "front") | nindent 6 }}
