# One image for the head and the workers. From the repository's root:
#
#   docker build --file cluster/Dockerfile --tag registry.example.com/tipray:0.1.0 .
#
# The torch and CuPy wheels bring CUDA 13, so a node needs only NVIDIA's driver.
FROM python:3.14-slim

# KubeRay's probes call wget. The VM autoscaler reaches its workers with ssh and rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY tipray /src/tipray
RUN pip install --no-cache-dir "/src[cuda13,hf]" "ray==2.61.0" boto3 && rm -rf /src

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
# Docker would create the parent of the token's mount as root.
RUN mkdir .ray
# Ray's VM launcher mounts ~ at the image's HOME, and at /root if the image sets none.
ENV HOME=/home/ray \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
