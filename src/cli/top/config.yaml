cgroups: {include: ["/**"]}
counters: [{preset: ipc}]
sessions:
  - {name: cpu, kind: cpu, frequency: 99, duration: 2s, every: 2s, window: 10s, stacks: true, busiest: 0}
  - {name: runqueue, kind: runqueue, duration: 500ms, every: 5s, busiest: 0}
history: {keep: 1m}
