# With nothing set, the agent runs its defaults. config.example.yaml shows every section.

# otlp: {endpoint: "http://127.0.0.1:4318", profiles: true}
# pyroscope: {endpoint: "http://127.0.0.1:4040"}
# languages: [jvm, python, node]
# history: {keep: 1h, memory: 8MiB}
# limits: {overhead: 1%}
