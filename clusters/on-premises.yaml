# Your own hosts, each with SSH, Docker, and NVIDIA's container toolkit with driver 580 or later.
# Change each value in capitals. If the registry is private, run `docker login` once on each host.
# Ray listens on the hosts' addresses and does not encrypt: use a private network.
cluster_name: selfreg

provider:
  type: local
  head_ip: HEAD_PRIVATE_IP
  worker_ips: [WORKER_1_PRIVATE_IP, WORKER_2_PRIVATE_IP]

auth:
  ssh_user: USER
  ssh_private_key: ~/.ssh/KEY

docker:
  image: REGISTRY/selfreg:1
  container_name: selfreg
  # With a disk that all hosts mount, data and runs need no bucket.
  run_options: [--ulimit nofile=65536:65536, --volume /SHARED:/SHARED]

# The token reaches workers through the head, and is in no command line.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
