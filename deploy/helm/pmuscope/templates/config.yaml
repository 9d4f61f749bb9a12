{{- $own := dict "kubernetes" (dict "api" .Values.apiServer.enabled "pod_labels" .Values.apiServer.podLabels) -}}
{{- if .Values.config.debuginfod }}{{ $_ := set $own "debuginfod" (dict "cache" "/var/cache/pmuscope") }}{{ end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pmuscope.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- mustMergeOverwrite $own .Values.config | toYaml | nindent 4 }}
