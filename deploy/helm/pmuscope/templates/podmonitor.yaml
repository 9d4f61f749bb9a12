{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "pmuscope.metadata" . | nindent 2 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "pmuscope.labels" . | nindent 6 }}
  podMetricsEndpoints:
    {{- $endpoint := dict "port" "metrics" "interval" .Values.podMonitor.interval "honorLabels" true }}
    {{- range $key, $value := .Values.podMonitor.endpoint }}{{ $_ := set $endpoint $key $value }}{{ end }}
    {{- /* Without the first, every series that has no pod of its own would be labelled as the agent's pod. */}}
    {{- $relabelings := list (dict "action" "labeldrop" "regex" "namespace|pod|container") (dict "action" "replace" "targetLabel" "job" "replacement" "pmuscope") }}
    {{- $_ := set $endpoint "relabelings" (concat $relabelings (.Values.podMonitor.endpoint.relabelings | default list)) }}
    {{- list $endpoint | toYaml | nindent 4 }}
{{- end }}
