# Each node makes its own guard from this. See e2b_compat/cluster/kubernetes.py.
apiVersion: v1
kind: PodTemplate
metadata:
  {{- include "e2b-compat.metadata" (list . "guard") | nindent 2 }}
template:
  metadata:
    labels:
      {{- include "e2b-compat.selector" (list . "guard") | nindent 6 }}
    annotations: {{ toJson .Values.guard.podAnnotations }}
  spec:
    {{- include "e2b-compat.pod" . | nindent 4 }}
    serviceAccountName: {{ include "e2b-compat.name" . }}-guard
    priorityClassName: {{ quote .Values.node.priorityClassName }}
    # It is never scheduled, so no other kind of taint applies.
    tolerations: [{operator: Exists, effect: NoExecute}]
    hostNetwork: true
    terminationGracePeriodSeconds: {{ int .Values.guard.drainTimeoutSeconds }}
    containers:
      - name: guard
        {{- include "e2b-compat.image" . | nindent 8 }}
        command: [python, -m, e2b_compat.cluster.guard]
        env:
          - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
        resources:
          requests: {cpu: 1m, memory: 48Mi}
        securityContext:
          {{- include "e2b-compat.unprivileged" . | nindent 10 }}
