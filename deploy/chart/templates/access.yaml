{{- $name := include "e2b-compat.name" . }}
{{- $global := printf "%s-%s-node" .Release.Namespace $name }}
{{- range list "node" "front" "guard" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "e2b-compat.metadata" (list $ .) | nindent 2 }}
  {{- with (index $.Values .).serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "e2b-compat.metadata" (list . "node") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, create, delete]}
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [{{ $name }}-guard], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "e2b-compat.metadata" (list . "guard") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
{{- range list "node" "guard" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "e2b-compat.metadata" (list $ .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ . }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}-{{ . }}, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $global }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  # The API servers' addresses, from which guests are kept.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $global }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}-node, namespace: {{ quote .Release.Namespace }}}]
---
# The right to create pods would otherwise turn root on one machine into root on all of them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $global }}}
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, DELETE]}
  matchConditions:
    - name: by-a-node
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}-node"
  variables:
    - {name: pod, expression: 'request.operation == "CREATE" ? object : oldObject'}
    - {name: machine, expression: 'request.userInfo.extra["authentication.kubernetes.io/node-name"][0]'}
  validations:
    - message: a node may create and delete only its own guard
      expression: >-
        variables.pod.metadata.name == "{{ $name }}-guard-" + variables.machine
        && variables.pod.spec.?nodeName.orValue("") == variables.machine
        && variables.pod.spec.serviceAccountName == "{{ $name }}-guard"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ $global }}}
spec: {policyName: {{ $global }}, validationActions: [Deny]}
