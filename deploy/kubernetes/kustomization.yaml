# pmuscope.yaml is the chart with its default values:
#   helm template pmuscope deploy/helm/pmuscope --namespace pmuscope >deploy/kubernetes/pmuscope.yaml
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, pmuscope.yaml]
images:
  - name: pmuscope
    newName: pmuscope # where you pushed the image that deploy/build-image made
# For nodes whose kernel.perf_event_paranoid is 3 or more:
# patches: [{path: paranoid3.yaml, target: {kind: DaemonSet}}]
