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
    --mirror=s3://BUCKET/breakout --workers.count=240 --replay.shards=8
    --cluster.start_timeout_seconds=900
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  # KubeRay 1.7 gives up for good after 300 s without a head, but retries if the submitter fails
  # first. So the submitter fails within about 100 s, and is not started again, to wait once more.
  submitterConfig:
    backoffLimit: 0
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 5
      containers:
        - name: submitter
          image: &image REGISTRY/distributed-rl:0.1.0
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
          livenessProbe:  # a head that vanishes does not close the stream of its log
            exec:
              command: [sh, -c, 'wget -q -t 1 -T 10 -O - "$RAY_DASHBOARD_ADDRESS/api/gcs_healthz"']
            periodSeconds: 15
            timeoutSeconds: 15
            failureThreshold: 6
      affinity:  # beside the head, since its own loss costs a retry too
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: { ray.io/node-type: head }
      tolerations:  # on a lost node no probe runs, and by default a pod stays there for 300 s
        - { key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30 }
        - { key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30 }
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes the token, and keeps it in a Secret
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      serviceType: ClusterIP  # nothing outside Kubernetes can reach the dashboard
      # Memory on the head: 4 GiB of object store, up to 8 of replay, and 1 for each process.
      rayStartParams:
        object-store-memory: "4294967296"
      template:
        spec:
          containers:
            - name: head
              image: *image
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
        # The job would wait for all `replicas`. With none, it starts on the head, and the workers
        # that find no core there make the autoscaler add pods.
        replicas: 0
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
