# A RayService for an app that imports serve_ext. Build the image as docs/operations.md describes.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: search
spec:
  serveConfigV2: |
    applications:
      - name: search
        import_path: search:app
        route_prefix: /
        runtime_env:
          env_vars:
            OMP_NUM_THREADS: "1"
        deployments:
          - name: Ingress
            num_replicas: 2
            ray_actor_options:
              num_cpus: 0.5
          - name: Embedder
            ray_actor_options:
              num_cpus: 1
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 32
            request_router_config:
              request_router_kwargs:
                serve_ext:
                  deadline: {max_s: 5}
                  batching: {on_conflict: error}
          - name: Ranker
            num_replicas: 2
            max_ongoing_requests: 16
            user_config:
              threshold: 0.4
  rayClusterConfig:
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: ray-head
              image: search:latest
              ports:
                - {containerPort: 6379, name: gcs}
                - {containerPort: 8265, name: dashboard}
                - {containerPort: 8000, name: serve}
              resources:
                requests: {cpu: 1, memory: 4Gi}
                limits: {cpu: 2, memory: 4Gi}
    workerGroupSpecs:
      - groupName: models
        replicas: 2
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: search:latest
                resources:
                  requests: {cpu: 4, memory: 8Gi}
                  limits: {cpu: 4, memory: 8Gi}
