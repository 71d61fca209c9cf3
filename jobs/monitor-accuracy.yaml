# Estimate a model's accuracy on a new week of images, and draw a sample to confirm it.
#
# It needs a monitor from `fit` and last week's run. Once the sample has labels, `tipray label`
# and `tipray estimate` give an interval, and need no cluster.
name: monitor-accuracy

steps:
  - >-
    score s3://my-bucket/incoming/week-02 --monitor s3://my-bucket/tipray/monitor
    --model timm:resnet50.a1_in1k --gpus 2 --out s3://my-bucket/tipray/week-02
  - estimate s3://my-bucket/tipray/week-02
  - compare s3://my-bucket/tipray/week-01 s3://my-bucket/tipray/week-02
  - >-
    select s3://my-bucket/tipray/week-02 --goal accuracy --budget 200
    --out s3://my-bucket/tipray/week-02-sample.csv
