---
# Source: pmuscope/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pmuscope
  namespace: pmuscope
  labels:
    app.kubernetes.io/name: pmuscope
    app.kubernetes.io/instance: "pmuscope"
automountServiceAccountToken: true
---
# Source: pmuscope/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: pmuscope
  namespace: pmuscope
  labels:
    app.kubernetes.io/name: pmuscope
    app.kubernetes.io/instance: "pmuscope"
data:
  config.yaml: |
    kubernetes:
      api: true
      pod_labels: []

---
# Source: pmuscope/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: pmuscope-pmuscope
  labels:
    app.kubernetes.io/name: pmuscope
    app.kubernetes.io/instance: "pmuscope"
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
# Source: pmuscope/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: pmuscope-pmuscope
  labels:
    app.kubernetes.io/name: pmuscope
    app.kubernetes.io/instance: "pmuscope"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: pmuscope-pmuscope
subjects:
  - kind: ServiceAccount
    name: pmuscope
    namespace: pmuscope

---
# Source: pmuscope/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pmuscope
  namespace: pmuscope
  labels:
    app.kubernetes.io/name: pmuscope
    app.kubernetes.io/instance: "pmuscope"
spec:
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
    type: RollingUpdate
  selector:
    matchLabels:
      app.kubernetes.io/name: pmuscope
      app.kubernetes.io/instance: "pmuscope"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pmuscope
        app.kubernetes.io/instance: "pmuscope"
    spec:
      serviceAccountName: pmuscope
      # Samples name processes by their ids on the node.
      hostPID: true
      terminationGracePeriodSeconds: 10
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      containers:
        - name: pmuscope
          image: "pmuscope:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/pmuscope/config.yaml
            - --listen=:10164
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: metrics, containerPort: 10164}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              cpu: "1"
              memory: 384Mi
            requests:
              cpu: 20m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            appArmorProfile:
              type: Unconfined
            capabilities:
              add:
              - PERFMON
              - SYS_PTRACE
              - DAC_READ_SEARCH
              - SYSLOG
              - IPC_LOCK
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsUser: 0
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: config, mountPath: /etc/pmuscope, readOnly: true}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            # This folder holds only links. The logs that they lead to are not mounted.
            - {name: log-links, mountPath: /var/log/containers, readOnly: true}
            - {name: tracefs, mountPath: /sys/kernel/tracing, readOnly: true}
      volumes:
        - name: config
          configMap: {name: pmuscope}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: log-links
          hostPath: {path: /var/log/containers}
        - name: tracefs
          hostPath: {path: /sys/kernel/tracing, type: Directory}
