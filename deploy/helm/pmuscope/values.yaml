# No image is published. Build one with deploy/build-image, push it where your nodes can pull it, and name it here.
image:
  repository: pmuscope
  tag: "" # the default is the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The agent's config file (docs/configuration.md). A change reaches running agents without a restart.
config: {}

# workload, revision and pod labels come from the API server. Without it the chart needs no RBAC.
apiServer:
  enabled: true
  podLabels: []

# Set this on nodes whose kernel.perf_event_paranoid is 3 or more, as on Debian and Ubuntu: it adds SYS_ADMIN.
paranoid3: false

# docs/security.md says what stops working without each of these.
capabilities:
  - PERFMON # open CPU-wide events
  - SYS_PTRACE # read other processes' maps and roots, to name their functions
  - DAC_READ_SEARCH # read binaries and JIT maps that only their owner may
  - SYSLOG # see kernel addresses
  - IPC_LOCK # map rings past the locked-memory limit

# The runtime's default AppArmor profile keeps a container from reading processes outside that profile.
appArmorUnconfined: true

# Mount the node's tracefs, which runqueue, syscall and offcpu sessions need.
tracefs: true

port: 10164
hostNetwork: false

# A Secret with a web config file under the key web.yaml, and the files that it names: TLS and basic auth.
webConfigSecret: ""

env: []
extraArgs: []
extraVolumes: []
extraVolumeMounts: []

resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {cpu: "1", memory: 384Mi}

nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}

# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s
  endpoint: {} # more keys of the endpoint, such as scheme, tlsConfig and basicAuth
rules:
  enabled: false
  labels: {}

# ConfigMaps for Grafana's dashboard sidecar.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
