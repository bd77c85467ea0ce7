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

# Where pods reach the coordinator. Empty: its Service.
advertise: ""

token:
  # A Secret whose key `token` is the admin token. Empty: one is made, and kept across upgrades.
  existingSecret: ""

tls:
  # A Secret of type kubernetes.io/tls. Empty: plain HTTP.
  existingSecret: ""

service:
  type: ClusterIP
  port: 7460

# For the database. SQLite needs a block device or a local disk, not NFS.
storage:
  size: 10Gi
  className: ""

# More flags for `rumor serve`.
extraArgs: []

resources:
  requests: {cpu: 250m, memory: 256Mi}
nodeSelector: {}
tolerations: []
