# A CPU head and up to eight spot GPU workers on Google Cloud. Run gcp-setup.sh first, and change
# each value in capitals. IMAGE must have Docker, gcloud, and NVIDIA's container toolkit with driver
# 580 or later.
# The launcher adds no firewall rule. The default network's rules admit SSH from outside, and
# Ray's ports only from the network itself.
cluster_name: selfreg
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: PROJECT

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/selfreg:1
  container_name: selfreg
  run_options: [--ulimit nofile=65536:65536]

# The token reaches workers through the head, and is in no command line.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    # No trial runs here: the head holds the driver, and is not a spot machine.
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams: {diskSizeGb: 200, sourceImage: IMAGE}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      # This type comes with one L4.
      machineType: g2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams: {diskSizeGb: 200, sourceImage: IMAGE}
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false
      serviceAccounts:
        - email: selfreg-worker@PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]

# Each host runs this before it pulls the image.
initialization_commands:
  - sudo usermod --append --groups docker $USER
  - >-
    gcloud auth print-access-token
    | docker login --username oauth2accesstoken --password-stdin $(echo REGISTRY | cut -d/ -f1)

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
