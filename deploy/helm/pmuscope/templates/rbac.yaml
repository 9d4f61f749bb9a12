apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "pmuscope.metadata" . | nindent 2 }}
automountServiceAccountToken: {{ .Values.apiServer.enabled }}
{{- if .Values.apiServer.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "pmuscope.name" . }}-{{ .Release.Namespace }}
  labels:
    {{- include "pmuscope.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "pmuscope.name" . }}-{{ .Release.Namespace }}
  labels:
    {{- include "pmuscope.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "pmuscope.name" . }}-{{ .Release.Namespace }}
subjects:
  - kind: ServiceAccount
    name: {{ include "pmuscope.name" . }}
    namespace: {{ .Release.Namespace }}
{{- end }}
