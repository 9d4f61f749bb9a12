{{- if .Values.rules.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "pmuscope.metadata" . | nindent 2 }}
    {{- with .Values.rules.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
