# A model from S3 on a cluster that scales with the load. Start the head node with RAYTRAIN_SERVE_TOKEN in its
# environment, or anyone who reaches the port can use the model. Set the bucket, then:
#   serve deploy serve/cluster.yaml
proxy_location: HeadOnly                      # the one node that is not preempted
http_options: {host: 0.0.0.0, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: raytrain
    import_path: raytrain.serving.deployment:build
    args:
      models:
        intents: s3://bucket/runs/finance-distil
      replicas: [2, 8]
      cpus: 2
      gpus: 0                                 # an export runs on CPUs
      max_queue: 128
      watch: 30
