{{- $node := .Values.node }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "e2b-compat.metadata" (list . "node") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "e2b-compat.selector" (list . "node") | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $node.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "e2b-compat.selector" (list . "node") | nindent 8 }}
      annotations:
        e2b-compat/database: {{ sha256sum .Values.database.url | trunc 8 | quote }}
        {{- with $node.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "e2b-compat.pod" . | nindent 6 }}
      serviceAccountName: {{ include "e2b-compat.name" . }}-node
      priorityClassName: {{ quote $node.priorityClassName }}
      nodeSelector: {{ toJson $node.nodeSelector }}
      tolerations: {{ toJson $node.tolerations }}
      # VMs outlive the pod, so their processes, cgroups and store belong to the machine.
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      terminationGracePeriodSeconds: 60
      containers:
        - name: node
          {{- include "e2b-compat.image" . | nindent 10 }}
          args: [node]
          {{- include "e2b-compat.environment" (list . $node) | nindent 10 }}
            - {name: E2B_COMPAT_DATA_DIR, value: {{ quote $node.dataDirectory }}}
            - {name: E2B_COMPAT_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: E2B_COMPAT_NODE_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: E2B_COMPAT_NODE_LISTEN, value: "0.0.0.0:{{ $node.port }}"}
            - {name: KUBERNETES_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: KUBERNETES_GUARD, value: {{ include "e2b-compat.name" . }}-guard}
          ports:
            - {name: node, containerPort: {{ $node.port }}}
          # It listens only once it is ready, and answers only the cluster's certificates.
          startupProbe:
            tcpSocket: {port: node}
            periodSeconds: 2
            failureThreshold: {{ div $node.startupTimeoutSeconds 2 }}
          readinessProbe: {tcpSocket: {port: node}, periodSeconds: 10, timeoutSeconds: 5}
          livenessProbe:
            {tcpSocket: {port: node}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson $node.resources }}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          # The default would be created in the machine's /dev.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: {{ quote $node.dataDirectory }}, mountPropagation: Bidirectional}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: devices, mountPath: /dev}
            - {name: cluster-key, mountPath: /etc/e2b-compat/cluster, readOnly: true}
            {{- with $node.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: data, hostPath: {path: {{ quote $node.dataDirectory }}, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        # A container's own /dev would lack a loop device that is made later.
        - {name: devices, hostPath: {path: /dev, type: Directory}}
        {{- include "e2b-compat.keyVolume" . | nindent 8 }}
        {{- with $node.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
