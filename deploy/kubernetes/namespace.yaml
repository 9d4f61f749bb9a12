apiVersion: v1
kind: Namespace
metadata:
  name: pmuscope
  labels:
    # The stricter Pod Security levels forbid hostPID, hostPath and these capabilities.
    pod-security.kubernetes.io/enforce: privileged
