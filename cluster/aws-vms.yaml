# Ray's VM autoscaler on AWS: a small head, and spot GPU workers that scale with the work.
#
#   (umask 077; mkdir -p ~/.ray; openssl rand -hex 32 > ~/.ray/tipray_token)
#   ray up aws-vms.yaml
#   ray dashboard aws-vms.yaml &   # an SSH tunnel to port 8265
#   RAY_AUTH_TOKEN_PATH=~/.ray/tipray_token tipray submit ../jobs/score-imagenet.yaml
#
# Ray's security group admits SSH, and traffic between these nodes. Add nothing to it.
cluster_name: tipray
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/tipray:0.1.0
  container_name: tipray
  worker_run_options: [--gpus=all]  # the launcher passes only --runtime=nvidia

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head runs the driver, and no shards
    node_config:
      InstanceType: m7i.xlarge
      # Ray's default image has a driver too old for CUDA 13. To resolve this parameter, you and
      # the head's role need ssm:GetParameters. An image id (ami-...) needs no such permission.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &volumes [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
      MetadataOptions: {HttpTokens: required}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      ImageId: *image
      BlockDeviceMappings: *volumes
      InstanceMarketOptions: {MarketType: spot}
      MetadataOptions: {HttpTokens: required}
      # A profile that may read and write your bucket. The head's role must be allowed to pass it.
      IamInstanceProfile: {Name: tipray-worker}

file_mounts:
  ~/.ray/auth_token: ~/.ray/tipray_token

setup_commands: []  # the image has everything
head_setup_commands: []

# Ray's default would put the dashboard on every interface.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
