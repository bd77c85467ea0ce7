image:
  # Built from deploy/Dockerfile. The CPU target is enough for the coordinator.
  repository: rumor
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

launch:
  # Lets the coordinator start jobs' pods in this namespace. Whoever has the admin token can then
  # run any image here, with any of the namespace's volume claims.
  enabled: false
  apiServer: https://kubernetes.default.svc
  # What jobs may ask for; anything else is refused. Of labels and annotations, list the keys.
  allow:
    # Whole names. An account that may read Secrets or create pods can get at every job's token.
    secret: []
    imagePullSecret: []
    serviceAccount: []
    # These may end in *, as in "prometheus.io/*". Services, network policies and webhooks act on
    # labels and annotations, so "*" can give a job more than it seems to.
    runtimeClass: []
    label: []
    annotation: []

# Where pods, and the line that `rumor submit` prints, reach the coordinator. Empty: its Service.
advertise: ""

token:
  # A Secret whose key `token` is the admin token. Empty: one is made, and kept across upgrades.
  existingSecret: ""

tls:
  # A Secret of type kubernetes.io/tls, which may be renewed in place. Empty: the coordinator makes a
  # certificate, keeps it in its database, and gives its pin to jobs' pods.
  existingSecret: ""
  # No HTTPS, as behind an ingress that ends TLS. Pods then send their tokens in the clear, unless
  # `advertise` is the ingress's https:// URL.
  plainHttp: false

service:
  type: ClusterIP
  port: 7460

# For the database. SQLite needs a block device or a local disk, not NFS.
storage:
  size: 10Gi
  className: ""

# More flags for `rumor serve`.
extraArgs: []

# The memory below covers the worst that requests can do within these two: 640 MiB, plus planMiB,
# plus 160 KiB for each connection. Raise it along with them. A worker needs two connections, and
# the largest plan about 750 MiB, or twice that while its job is changed.
maxConnections: 2048
planMiB: 1024

resources:
  requests: {cpu: 250m, memory: 2Gi}
  limits: {memory: 2Gi}
nodeSelector: {}
tolerations: []
