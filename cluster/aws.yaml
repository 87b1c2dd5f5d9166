# Ray's cluster launcher on AWS: an on-demand GPU head, and spot CPU workers. docs/cluster.md has
# the commands. Set the image, the region, and an AMI of that region with Docker, NVIDIA's driver and
# its container toolkit. `ray up` must be of Ray 2.61 or later, which knows `auth_mode`.
cluster_name: distributed-rl
auth_mode: token  # `ray up` sends your ~/.ray/auth_token to the nodes over SSH
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # spot instances cannot be stopped and kept

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/distributed-rl:0.1.0
  container_name: distributed-rl
  run_options:
    - --ulimit nofile=65536:65536
    # Ray passes --runtime=nvidia where there is a GPU, and that shows no card unless it is asked to.
    - -e NVIDIA_VISIBLE_DEVICES=all
    - -e NVIDIA_DRIVER_CAPABILITIES=compute,utility

head_node_type: head
available_node_types:
  head:  # 32 cores, 128 GB and one GPU
    resources: {}
    node_config:
      InstanceType: g6.8xlarge
      ImageId: AMI_ID
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 200 }
  spot:  # 32 cores and 64 GB
    min_workers: 0  # workers that wait for a core make the cluster grow
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: c7a.8xlarge
      ImageId: AMI_ID
      InstanceMarketOptions: { MarketType: spot }
      BlockDeviceMappings: *disk

# The image has everything. Ray's defaults here would install a nightly wheel.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard and job server listen on loopback, and `ray dashboard` reaches them over SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
