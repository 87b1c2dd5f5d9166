# The image for every node. From the top of the repository:
#   docker build -f cluster/Dockerfile -t REGISTRY/distributed-rl:0.1.0 .
# PyTorch's wheel brings its own CUDA libraries; the GPU's driver comes from the host.
FROM python:3.11-slim-bookworm

# Ray's launcher needs rsync and ssh on the head, and KubeRay's health probes need wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Only these are copied, so no run folder or credential can end up in the image.
COPY pyproject.toml README.md /src/
COPY configs /src/configs
COPY distributed_rl /src/distributed_rl
# rayjob.yaml names the same release. boto3 is for the autoscaler on AWS.
ARG RAY=2.61.0
RUN pip install --no-cache-dir "/src[s3]" "ray==$RAY" "boto3==1.*" && rm -rf /src

# Ray's launcher mounts the token in $HOME/.ray, and reads HOME from the image's ENV alone. The
# token belongs to the host's SSH user, whose id is 1000 on AWS's images.
RUN useradd --create-home --uid 1000 ray && install -d -o ray -g ray -m 700 /home/ray/.ray
USER 1000
WORKDIR /home/ray
ENV HOME=/home/ray RAY_USAGE_STATS_ENABLED=0
CMD ["bash"]
