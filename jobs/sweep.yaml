# Choose DeepFPC's P and S, then the accuracy monitor's options. The model runs once an image.
#
# Each sweep leaves trials.parquet, heat-map.svg and a monitor that `score` takes.
name: sweep

steps:
  - >-
    infer s3://my-bucket/imagenet/train --model timm:resnet50.a1_in1k --gpus 8
    --out s3://my-bucket/tipray/train-outputs
  - >-
    infer s3://my-bucket/imagenet/val --model timm:resnet50.a1_in1k --gpus 8
    --out s3://my-bucket/tipray/val-outputs
  - >-
    sweep --train s3://my-bucket/tipray/train-outputs
    --validation s3://my-bucket/tipray/val-outputs
    --correct-clusters 1 2 3 5 8 12 16 20 --error-clusters 1 2 3 5 8 12 16 20
    --out s3://my-bucket/tipray/box-sweep
  - >-
    sweep --method mlp-ensemble --validation s3://my-bucket/tipray/val-outputs
    --search optuna --trials 40 --out s3://my-bucket/tipray/monitor-sweep
