# The agent, Prometheus and Grafana on one machine, all on its loopback. Run deploy/build-image first.
name: pmuscope
services:
  pmuscope:
    image: ${PMUSCOPE_IMAGE:-pmuscope:0.1.0}
    pull_policy: never
    command: [--config, /etc/pmuscope/config.yaml, --listen, "127.0.0.1:10164"]
    network_mode: host
    pid: host
    read_only: true
    mem_reservation: 64m
    mem_limit: 384m
    cpus: 1
    cap_drop: [ALL]
    # Where kernel.perf_event_paranoid is 3 or more, set PERF_CAPABILITY=SYS_ADMIN.
    cap_add: ["${PERF_CAPABILITY:-PERFMON}", SYS_PTRACE, DAC_READ_SEARCH, SYSLOG, IPC_LOCK]
    security_opt: ["no-new-privileges:true", "apparmor:unconfined"]
    volumes:
      - ./config.yaml:/etc/pmuscope/config.yaml:ro
      - /sys/fs/cgroup:/host/cgroup:ro
      - /sys/kernel/tracing:/sys/kernel/tracing:ro
    restart: unless-stopped
  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --web.listen-address=127.0.0.1:9090
      # So that what a container uses before its first scrape is seen.
      - --enable-feature=created-timestamp-zero-ingestion
    network_mode: host
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../dashboards/rules.yaml:/etc/prometheus/rules.yaml:ro
    restart: unless-stopped
  grafana:
    image: grafana/grafana:12.1.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/fleet.json
    volumes:
      - ./datasource.yaml:/etc/grafana/provisioning/datasources/pmuscope.yaml:ro
      - ./dashboards.yaml:/etc/grafana/provisioning/dashboards/pmuscope.yaml:ro
      - ../../dashboards:/dashboards:ro
    restart: unless-stopped
