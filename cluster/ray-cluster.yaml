# A standing cluster for KubeRay 1.6 or later. GPU workers scale with the work.
#
#   kubectl create secret generic tipray-storage --from-env-file=aws.env
#   kubectl apply --filename network-policy.yaml --filename ray-cluster.yaml
#   kubectl port-forward service/tipray-head-svc 8265 &
#   export RAY_AUTH_TOKEN=$(kubectl get secret tipray -o jsonpath='{.data.auth_token}' | base64 -d)
#   tipray submit ../jobs/score-imagenet.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tipray
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"  # the head runs the driver, and no shards
      dashboard-host: 127.0.0.1  # a port-forward still reaches it
    template:
      metadata:
        labels: {app.kubernetes.io/part-of: tipray}
      spec:
        containers:
          - name: ray-head
            image: registry.example.com/tipray:0.1.0
            # Without this Secret, the pods use their service account's role.
            envFrom: [{secretRef: {name: tipray-storage, optional: true}}]
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: tipray}
        spec:
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: registry.example.com/tipray:0.1.0
              envFrom: [{secretRef: {name: tipray-storage, optional: true}}]
              resources:  # the cores decode images for the GPU
                requests: {cpu: "12", memory: 32Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "12", memory: 32Gi, nvidia.com/gpu: "1"}
