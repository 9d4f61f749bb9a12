apiVersion: 1
providers:
  - name: pmuscope
    folder: pmuscope
    options:
      path: /dashboards
