# Only tipray's own pods, and the KubeRay operator at the Jobs API, may connect to tipray's pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tipray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: tipray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: tipray}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}  # where your operator runs
          podSelector:
            # Helm and kustomize set different names, but the same component.
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265, protocol: TCP}]
