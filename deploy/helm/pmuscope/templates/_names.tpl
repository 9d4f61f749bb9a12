{{- define "pmuscope.name" -}}
{{- ternary .Release.Name (printf "%s-pmuscope" .Release.Name) (contains "pmuscope" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "pmuscope.labels" -}}
app.kubernetes.io/name: pmuscope
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "pmuscope.metadata" -}}
name: {{ include "pmuscope.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "pmuscope.labels" . | nindent 2 }}
{{- end -}}
