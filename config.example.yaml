# yaml-language-server: $schema=docs/config.schema.json
# Every key is optional. docs/configuration.md lists them all, and `pmuscope check --config FILE` validates a file.

listen: 127.0.0.1:10164 # ":10164" is every interface
interval: 5s # counters are read at least this often, and at each scrape or push

cgroups:
  # The default is every container and system service. * is one path component, ** any depth.
  # include: ["/system.slice/*", "/kubepods.slice/**/*.scope"]
  exclude: ["/system.slice/systemd-*"]
  engine: auto # auto | shared | kernel
  linger: 2m # how long a removed cgroup's final values stay

# Each entry is one perf group. Leave the key out for the default groups, or write [] for none.
counters:
  - preset: ipc
  - preset: topdown
    per: [cpu, cgroup]
  - preset: memory-bandwidth
  - name: sched
    events: [cpu-clock, context-switches, cpu-migrations, page-faults]
    derived:
      faults_per_cpu_ms: page-faults / cpu-clock * 1e6
  - name: l2
    when: {arch: arm64, cpu_model: neoverse} # one file can serve a mixed fleet
    events: ["cpu/event=0x16,name=accesses/", "cpu/event=0x17,name=refills/"]
    derived: {l2_miss_ratio: refills / accesses}

# Each entry samples for `duration` in every `every`, and holds nothing open in between.
sessions:
  - name: cpu
    kind: cpu # the event is cycles, else cpu-clock
    frequency: 19
    duration: 10s
    every: 10s # equal to `duration`, so sampling never stops
    window: 1m # the gauges and /profiles describe the runs of this time
    top: 10
    stacks: true # whole stacks for flame graphs, with or without frame pointers
    watch: ["*malloc*"] # published whenever they are sampled
  - name: memory
    kind: memory # Arm SPE, AMD IBS or Intel PEBS
    rank_by: [latency, tlb_walks]
  - name: runqueue
    kind: runqueue
    duration: 5s
  - name: disk
    kind: syscall
    syscalls: [fsync, fdatasync]
    every: 5m
  # - {name: blocked, kind: offcpu} # on what threads wait: a lock, the disk, the network
  # - {name: checkout, kind: function, processes: [shop], functions: ["shop::checkout*"]}

# Finished runs stay in memory, for /profiles and the page. Older ones are merged into coarser ones.
history:
  keep: 1h
  memory: 8MiB

# The runtimes whose functions are read from the memory of their processes. [] reads none.
# languages: [jvm, python, node]

# Debug files for stripped programs. A request tells the server what runs here.
# debuginfod:
#   urls: [https://debuginfod.example.org]

# Push is off unless an endpoint is set here or by OTEL_EXPORTER_OTLP_ENDPOINT.
# otlp:
#   endpoint: http://127.0.0.1:4318
#   protocol: http/protobuf # or grpc
#   interval: 15s
#   profiles: true # the stacks of each run too
#   max_request_size: 1MB # a larger push is split
#   headers:
#     authorization: Bearer ${OTLP_TOKEN}

# The stacks of each run, with a service_name for each workload.
# pyroscope:
#   endpoint: http://127.0.0.1:4040
#   tenant: platform

limits:
  cgroups: 2048
  series: 50000
  symbol_memory: 24MiB
  overhead: 1% # of each CPU's time, at switches and calls. Past it a source is on only in slices
