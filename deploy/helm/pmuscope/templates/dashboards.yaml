{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pmuscope.name" $ }}-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "pmuscope.labels" $ | nindent 4 }}
    {{- toYaml $.Values.dashboards.labels | nindent 4 }}
data:
  pmuscope-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | quote }}
{{- end }}
{{- end }}
