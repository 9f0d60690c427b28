# Required. What clients set E2B_DOMAIN to, with its port unless that is 443.
# *.DOMAIN must resolve to the Service.
domain: ""

image:
  # Required. Where you pushed the image of deploy/Containerfile.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Required: a postgresql:// URL, or a Secret that holds one under `key`.
database:
  url: ""
  existingSecret: ""
  key: url

objectStore:
  # Required: s3://BUCKET/PREFIX, or a shared directory that both roles' `volumeMounts` provide.
  url: ""
  # For a store other than Amazon's.
  endpoint: ""
  region: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, the pods use the
  # cloud's own identity; see `serviceAccountAnnotations`.
  existingSecret: ""

# The database is unreadable without this key, so back it up. The chart makes one, and keeps it
# across upgrades and uninstalls. Tools that only render the chart, such as Argo CD, cannot see
# that one exists: give them a Secret with at least 32 random characters under `key`.
clusterKey:
  existingSecret: ""
  key: key

# A kubernetes.io/tls Secret for *.DOMAIN. A renewal needs no restart. Without one, the fronts
# share a private CA.
tls:
  existingSecret: ""

# Settings of both roles, named as in the TOML file, such as `history_days: 30`.
settings: {}

node:
  # Settings of the nodes alone, such as `templates: [base]`.
  settings: {}
  # On each machine. Give it a disk of its own: the kubelet cannot account for VMs.
  dataDirectory: /var/lib/e2b-compat
  # On each machine's own address. Fronts must be able to reach it.
  port: 7443
  # To use other labels, also set this one to null.
  nodeSelector:
    e2b-compat/node: "true"
  tolerations:
    - {key: e2b-compat/node, operator: Exists, effect: NoSchedule}
  # Some clusters, such as GKE's, allow this class only in a namespace with a ResourceQuota for it.
  priorityClassName: system-node-critical
  # The server's own. VMs run outside the pod.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  # How many nodes an upgrade restarts at once. Their sandboxes keep running.
  maxUnavailable: 1
  # The first start builds the guests' images.
  startupTimeoutSeconds: 3600
  # For what must come from a Secret, such as an E2B_COMPAT_UPSTREAM_PROXY with a password.
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  serviceAccountAnnotations: {}

# A small pod beside each node, which makes `kubectl drain` wait until the node is empty.
guard:
  # After this long, a drain goes on although the node is not empty.
  drainTimeoutSeconds: 3600
  # They keep autoscalers from removing a machine that looks idle to them.
  podAnnotations:
    cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    karpenter.sh/do-not-disrupt: "true"

front:
  replicas: 2
  # Settings of the fronts alone.
  settings: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  # How long a stopping front still accepts connections, while load balancers forget it.
  stopDelaySeconds: 10
  # How many fronts may be evicted at once.
  maxUnavailable: 1
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  serviceAccountAnnotations: {}

# It carries TLS as it is. Whatever is in front of it must do so too, and allow long connections.
service:
  type: LoadBalancer
  port: 443
  annotations: {}
  loadBalancerSourceRanges: []

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  # Required: a Secret whose `token` is what `e2b-compat keys metrics` prints. Unless a public CA
  # signed your own certificate, it also needs the CA as `ca.crt`.
  existingSecret: ""
  # Whether `tls.existingSecret` comes from a CA that Prometheus does not know.
  privateCA: false
  interval: 30s
  labels: {}
