apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "pmuscope.metadata" . | nindent 2 }}
spec:
  updateStrategy:
    {{- if eq .Values.updateStrategy.type "OnDelete" }}
    type: OnDelete
    {{- else }}
    {{- toYaml .Values.updateStrategy | nindent 4 }}
    {{- end }}
  selector:
    matchLabels:
      {{- include "pmuscope.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "pmuscope.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "pmuscope.name" . }}
      # Samples name processes by their ids on the node.
      hostPID: true
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      terminationGracePeriodSeconds: 10
      {{- with .Values.podSecurityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: pmuscope
          image: {{ include "pmuscope.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --config=/etc/pmuscope/config.yaml
            - --listen=:{{ .Values.port }}
            {{- if .Values.webConfigSecret }}
            - --web.config.file=/etc/pmuscope-web/web.yaml
            {{- end }}
            {{- with .Values.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- $context := include "pmuscope.securityContext" . | fromYaml }}
            {{- range $key, $value := .Values.securityContext }}{{ $_ := set $context $key $value }}{{ end }}
            {{- toYaml $context | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/pmuscope, readOnly: true}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            # This folder holds only links. The logs that they lead to are not mounted.
            - {name: log-links, mountPath: /var/log/containers, readOnly: true}
            {{- if .Values.tracefs }}
            - {name: tracefs, mountPath: /sys/kernel/tracing, readOnly: true}
            {{- end }}
            {{- if .Values.webConfigSecret }}
            - {name: web, mountPath: /etc/pmuscope-web, readOnly: true}
            {{- end }}
            {{- if .Values.config.debuginfod }}
            - {name: cache, mountPath: /var/cache/pmuscope}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ include "pmuscope.name" . }}}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: log-links
          hostPath: {path: /var/log/containers}
        {{- if .Values.tracefs }}
        - name: tracefs
          hostPath: {path: /sys/kernel/tracing, type: Directory}
        {{- end }}
        {{- with .Values.webConfigSecret }}
        - name: web
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if .Values.config.debuginfod }}
        - name: cache
          emptyDir: {}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
