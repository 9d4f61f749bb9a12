{{- define "pmuscope.name" -}}
{{- $chart := .Values.nameOverride | default "pmuscope" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name $chart) (contains $chart .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "pmuscope.labels" -}}
app.kubernetes.io/name: {{ .Values.nameOverride | default "pmuscope" }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "pmuscope.metadata" -}}
name: {{ include "pmuscope.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "pmuscope.labels" . | nindent 2 }}
{{- end -}}

{{- define "pmuscope.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end -}}

{{- define "pmuscope.securityContext" -}}
runAsUser: 0 # added capabilities take effect only for user 0
readOnlyRootFilesystem: true
{{- $capabilities := concat .Values.capabilities (ternary (list "SYS_ADMIN") list .Values.paranoid3) | uniq }}
{{- if not (or (has "SYS_ADMIN" $capabilities) .Values.securityContext.privileged) }}
allowPrivilegeEscalation: false
{{- end }}
seccompProfile: {{ toJson .Values.seccompProfile }}
{{- if .Values.appArmorUnconfined }}
appArmorProfile: {type: Unconfined}
{{- end }}
capabilities: {drop: [ALL], add: {{ toJson $capabilities }}}
{{- end -}}
