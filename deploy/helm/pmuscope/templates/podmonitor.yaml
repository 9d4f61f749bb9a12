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
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      honorLabels: true
      relabelings:
        # Otherwise every series without a pod of its own would be labelled as the agent's pod.
        - {action: labeldrop, regex: namespace|pod|container}
        - {action: replace, targetLabel: job, replacement: pmuscope}
      {{- with .Values.podMonitor.endpoint }}{{ toYaml . | nindent 6 }}{{ end }}
{{- end }}
