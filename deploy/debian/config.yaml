# With nothing set, the agent runs its defaults. It reloads this file when it changes.
# /usr/share/doc/pmuscope has config.example.yaml and configuration.md.
listen: 127.0.0.1:10164

# otlp: {endpoint: "http://127.0.0.1:4318", profiles: true}
# pyroscope: {endpoint: "http://127.0.0.1:4040"}
# languages: [jvm, python, node]
# history: {keep: 1h, memory: 8MiB}
# limits: {overhead: 1%}
