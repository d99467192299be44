# A Ray cluster on AWS: a small on-demand head that runs the queue, and spot GPU workers that scale from zero.
# It fits Ray's schema, but has not been launched on AWS. docs/autoscaling.md has the steps.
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
    - --env RAYTRAIN_STORAGE=s3://FILL-THIS-IN/runs  # the team's storage, whose queue the head runs
    - --env RAY_AUTH_MODE=token
    - --env RAY_JOB_STOP_WAIT_TIME_S=120  # time to save: by default `ray job stop` kills a driver after 3 s
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=nowhere  # or Ray posts one report to say that statistics are off

head_node_type: head
available_node_types:
  head:
    # No CPUs on offer, so that no worker is placed beside the driver and the coordinator.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # Fill this in. Ray's default is Ubuntu 18.04, whose NVIDIA driver is too old for PyTorch. This prints the id of
      # AWS's current image with the driver, Docker and the container toolkit:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image ami-FILL-THIS-IN
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}
  spot_gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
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
  # The scheduler and the console, each started again if it dies. flock keeps a repeated `ray up` from doubling them.
  - |
    for command in scheduler console; do
      RAY_ADDRESS=http://127.0.0.1:8265 nohup setsid flock --nonblock ~/raytrain-$command.lock \
        sh -c "until python -m raytrain $command; do sleep 5; done" >>~/raytrain-$command.log 2>&1 </dev/null &
    done

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
  # AWS gives two minutes' notice. As a drain, it lets this node's workers leave at a step boundary.
  - |
    nohup setsid python -m raytrain.cluster.spot_notice --metadata http://169.254.169.254 \
      --address "$RAY_HEAD_IP:6379" >~/spot-notice.log 2>&1 </dev/null &
    true
