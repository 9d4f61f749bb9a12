counters:
  - preset: ipc
  - name: sched
    events: [cpu-clock, context-switches, cpu-migrations, page-faults]
sessions:
  - {name: cpu, kind: cpu}
