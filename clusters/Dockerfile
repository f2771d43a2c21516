# The image of every node. Build it in the project's folder, and push it where your nodes can pull:
#   docker build -f clusters/Dockerfile -t REGISTRY/selfreg:1 .
# torch's wheel brings its own CUDA libraries, so a host needs only NVIDIA's container toolkit and
# a driver of version 580 or later, which is what CUDA 13 asks for.
FROM python:3.14-slim

# Ray's launcher needs ssh and rsync on the head, and KubeRay's probes need wget.
RUN apt-get update \
 && apt-get install -y --no-install-recommends openssh-client procps rsync sudo wget \
 && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY selfreg_ray /src/selfreg_ray
COPY search_spaces /src/search_spaces
COPY clusters /src/clusters
# The last four are what the autoscaler on the head talks to AWS and GCP with. aiobotocore comes
# before boto3, so that pip picks a boto3 that suits it.
RUN pip install --no-cache-dir '/src[cluster,s3,gcs,azure,onnx]' \
    aiobotocore boto3 cryptography google-api-python-client google-auth-httplib2

# NVIDIA's runtime shows a container no card unless it asks, and GKE mounts the driver's
# libraries in a place of its own.
ENV NVIDIA_VISIBLE_DEVICES=all \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
