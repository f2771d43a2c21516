# A CPU head and up to eight spot GPU workers on AWS. Deploy aws-setup.yaml first, in the same
# region, and change each value in capitals. AMI must have Docker, the AWS CLI, and NVIDIA's
# container toolkit with driver 580 or later.
# The launcher's security group admits SSH from outside, and all else only from the cluster itself.
cluster_name: selfreg
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/selfreg:1
  container_name: selfreg
  run_options: [--ulimit nofile=65536:65536, --env AWS_DEFAULT_REGION=us-west-2]

# The token reaches workers through the head, and is in no command line.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    # No trial runs here: the head holds the driver, and is not a spot machine.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: AMI
      IamInstanceProfile: {Name: selfreg-head}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: AMI
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: selfreg-worker}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}

# Each host runs this before it pulls the image.
initialization_commands:
  - >-
    aws ecr get-login-password --region us-west-2
    | docker login --username AWS --password-stdin REGISTRY

# The image has all that is needed; left out, these would install a nightly Ray.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
