counters:
  - preset: ipc
  - name: sched
    events: [cpu-clock, context-switches, cpu-migrations, page-faults]
sessions:
  - {name: cpu, kind: cpu}
  - {name: memory, kind: memory}
  - {name: runqueue, kind: runqueue, duration: 5s}
