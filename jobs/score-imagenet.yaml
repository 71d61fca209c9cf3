# Rank ImageNet's test images by the chance that ResNet-50 got them wrong.
#
# Copy this file, put in your own bucket, and run:  tipray submit score-imagenet.yaml
# If the job is interrupted, submit it again: it resumes.
name: score-imagenet

# Commands as you would type them, run in order. An autoscaler grows the cluster to --gpus.
steps:
  - >-
    fit --train s3://my-bucket/imagenet/train --validation s3://my-bucket/imagenet/val
    --model timm:resnet50.a1_in1k --gpus 8 --out s3://my-bucket/tipray/monitor
  - >-
    score s3://my-bucket/imagenet/test --monitor s3://my-bucket/tipray/monitor
    --model timm:resnet50.a1_in1k --gpus 8 --out s3://my-bucket/tipray/test-run
  - select s3://my-bucket/tipray/test-run --budget 1000 --out s3://my-bucket/tipray/to-label.csv

# Files and directories beside this one to send. Those that --model, --weights and --classes
# name, and the local files that the model imports, are sent without being listed.
files: []

# Packages that your model needs and the cluster's image lacks.
pip: []

# Settings for every process, such as AWS_ENDPOINT_URL. Credentials belong on the cluster.
environment: {}
