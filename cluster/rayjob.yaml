# A KubeRay job (KubeRay 1.6 or later): a GPU head, and CPU workers that may sit on spot nodes.
# Set the image and the mirror's bucket. docs/cluster.md has the commands.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distributed-rl
spec:
  # If the head is lost, each retry gets a new cluster and resumes from the mirror.
  entrypoint: >-
    drl train apex --games=breakout --run_dir=/home/ray/runs/breakout
    --mirror=s3://BUCKET/breakout --workers.count=240 --cluster.start_timeout_seconds=900
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes the token, and keeps it in a Secret
    headGroupSpec:
      serviceType: ClusterIP  # nothing outside Kubernetes can reach the dashboard
      # Memory on the head: 4 GiB of object store, up to 8 of replay, and 1 for each process.
      rayStartParams:
        object-store-memory: "4294967296"
      template:
        spec:
          containers:
            - name: head
              image: &image REGISTRY/distributed-rl:0.1.0
              envFrom:
                - secretRef:  # WANDB_API_KEY, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
                    name: distributed-rl
                    optional: true
              resources:
                requests: &head { cpu: "16", memory: 48Gi, nvidia.com/gpu: "1" }
                limits: *head
              volumeMounts: &mounts
                - { name: shared-mem, mountPath: /dev/shm }
          volumes: &volumes
            - name: shared-mem  # holds the object store, and counts against the pod's memory
              emptyDir: { medium: Memory, sizeLimit: 6Gi }
    workerGroupSpecs:
      - groupName: cpu
        replicas: 8
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          object-store-memory: "4294967296"
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  requests: &worker { cpu: "30", memory: 48Gi }
                  limits: *worker
                volumeMounts: *mounts
            volumes: *volumes
