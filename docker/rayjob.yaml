# One job on a cluster of its own, for KubeRay 1.6 or later. docs/clusters.md says how to use it.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lora-orchestrator
spec:
  entrypoint: exec python -m orchestrator.jobs.kuberay /job/job.yaml
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "600"}
  backoffLimit: 2 # each retry resumes; the entry point keeps a cancelled or refused job from being retried
  shutdownAfterJobFinishes: true
  submitterPodTemplate: # KubeRay adds the command and the cluster's token
    spec:
      restartPolicy: Never
      securityContext: &user {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: submitter
          image: &image registry.example.com/lora-orchestrator:cuda
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: *user
          containers:
            - name: head
              image: *image
              envFrom:
                - secretRef: {name: lora-orchestrator}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts: &mounts
                - {name: job, mountPath: /job}
          volumes: &volumes
            - name: job
              configMap: {name: lora-orchestrator}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
