counters:
  - preset: ipc
  - name: sched
    events: [cpu-clock, context-switches, cpu-migrations, page-faults]
sessions:
  - {name: cpu, kind: cpu, frequency: 19, duration: 10s, every: 10s, window: 1m, stacks: true}
  - {name: memory, kind: memory}
  - {name: runqueue, kind: runqueue, duration: 5s}
