# One command on a cluster of its own, which is deleted afterwards. For KubeRay 1.6 or later.
#
#   kubectl apply --filename network-policy.yaml --filename ray-job.yaml
#   kubectl logs --follow job/tipray-score
#
# The operator polls the Jobs API, so here it listens on the pod's address. It asks for the token,
# and the network policy admits only the operator and these pods.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tipray-score
spec:
  entrypoint: >-
    tipray score s3://my-bucket/imagenet/test --monitor s3://my-bucket/tipray/monitor
    --model timm:resnet50.a1_in1k --gpus 8 --out s3://my-bucket/tipray/test-run
  backoffLimit: 2  # each new attempt keeps the finished shards
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  submitterPodTemplate:
    metadata:
      labels: {app.kubernetes.io/part-of: tipray}
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: registry.example.com/tipray:0.1.0
  rayClusterSpec:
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
