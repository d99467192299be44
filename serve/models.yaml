# Two models on one machine or cluster:
#   serve run serve/models.yaml       or, on a running cluster,       serve deploy serve/models.yaml
# Deploying a changed file starts new replicas beside the old ones, so the cluster needs room for both.
http_options: {host: 127.0.0.1, port: 8000}   # left out, the host would be every interface
logging_config: {enable_access_log: false}    # a query string may hold a client's text
applications:
  - name: raytrain
    import_path: raytrain.serving.deployment:build
    args:
      models:
        intents: ~/raytrain-runs/finance-distil
        diseases: ~/raytrain-runs/health-diseases
      replicas: 1
