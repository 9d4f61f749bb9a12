# No image is published. Build one with deploy/build-image, push it where your nodes can pull it, and name it here.
image:
  repository: pmuscope
  tag: "" # the default is the chart's appVersion
  digest: "" # sha256:...
  pullPolicy: IfNotPresent
imagePullSecrets: []
nameOverride: ""
fullnameOverride: ""

# The agent's config file (docs/configuration.md). A change reaches running agents without a restart.
config: {}
#  otlp: {endpoint: "http://collector.monitoring:4318", profiles: true}
#  pyroscope: {endpoint: "http://pyroscope.monitoring:4040"}
#  languages: [jvm, python, node]
#  history: {keep: 1h, memory: 8MiB}
#  limits: {overhead: 1%}
#  debuginfod: {urls: ["https://debuginfod.example.org"]} # it gets an emptyDir for its cache

# workload, revision and pod labels come from the API server. Without it the chart needs no RBAC.
apiServer:
  enabled: true
  podLabels: []

# Set this on nodes whose kernel.perf_event_paranoid is 3 or more, as on Debian and Ubuntu: it adds SYS_ADMIN.
# A `function` session needs that on every node.
paranoid3: false

# docs/security.md says what stops working without each of these.
capabilities:
  - PERFMON # open CPU-wide events
  - SYS_PTRACE # read other processes' maps and roots and the memory of runtimes, to name their functions
  - DAC_READ_SEARCH # read binaries and JIT maps that only their owner may
  - SYSLOG # see kernel addresses
  - IPC_LOCK # map rings past the locked-memory limit

# The runtime's default AppArmor profile keeps a container from reading processes outside that profile.
appArmorUnconfined: true

# The default profile of older CRI-O allows perf_event_open only with both PERFMON and SYS_ADMIN. There, name a
# Localhost profile that allows the call, or Unconfined.
seccompProfile: {type: RuntimeDefault}

# Each key replaces the one that the chart gives the container.
securityContext: {}
podSecurityContext: {}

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

# docs/deployment.md gives the reason for each figure.
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {cpu: "1", memory: 384Mi}

updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 10%}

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
  endpoint: {} # more keys of the endpoint, such as scheme, tlsConfig and basicAuth. relabelings follow the chart's own
rules:
  enabled: false
  labels: {}

# ConfigMaps for Grafana's dashboard sidecar.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
