# With nothing set, the agent runs its defaults. It reloads this file when it changes.
# /usr/share/doc/pmuscope has config.example.yaml and configuration.md.
listen: 127.0.0.1:10164
