# A Ray cluster on AWS: a small on-demand head, and spot GPU workers that scale from zero.
# It fits Ray's schema, but has not been launched on AWS. docs/clusters.md has the steps.
cluster_name: raytrain
max_workers: 8
upscaling_speed: 10
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  head_image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-gpu
  container_name: raytrain
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=nowhere  # or Ray posts one report to say that statistics are off

head_node_type: head
available_node_types:
  head:
    # No CPUs on offer, so that no worker is placed beside the driver and the coordinator.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}
  spot_gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      InstanceMarketOptions: {MarketType: spot}
      # The profile that Ray makes for the head, which can reach S3. Prefer one of your own, limited to one bucket.
      IamInstanceProfile: {Name: ray-autoscaler-v1}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}

file_mounts:
  ~/raytrain: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - pip install --constraint ~/raytrain/constraints.txt ~/raytrain

head_start_ray_commands:
  - ray stop
  # A dead node is noticed after five missed checks, and its replica is then placed again.
  - >-
    RAY_health_check_period_ms=1000
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
  # AWS gives two minutes' notice. As a drain, it lets this node's workers leave at a step boundary.
  - |
    nohup setsid sh -c '
      metadata=http://169.254.169.254/latest
      while sleep 2; do
        token=$(curl -sf -m 2 -X PUT -H "X-aws-ec2-metadata-token-ttl-seconds: 60" $metadata/api/token)
        curl -sf -m 2 -H "X-aws-ec2-metadata-token: $token" $metadata/meta-data/spot/instance-action &&
          RAY_ADDRESS="$1" ray drain-node --address="$1" --reason=DRAIN_NODE_REASON_PREEMPTION \
            --reason-message="spot notice" --deadline-remaining-seconds=110 &&
          break
      done' notice "$RAY_HEAD_IP:6379" >~/spot-notice.log 2>&1 </dev/null &
    true
