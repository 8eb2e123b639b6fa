# A Ray head, two workers, MLflow and an object store. docs/clusters.md says how to use it.
name: lora-orchestrator

x-ours: &ours
  image: lora-orchestrator:cpu
  pull_policy: never # the head builds it, and no registry has it
  init: true

x-token: &token
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?Set it to a long random text}

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?Set it to any name}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?Set it to a long random text}

services:
  head:
    <<: *ours
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: ray start --block --head --num-cpus=0 --port=6379 --dashboard-host=head
    environment:
      <<: [*token, *keys]
      AWS_ENDPOINT_URL: http://store:8333
      HF_TOKEN: ${HF_TOKEN:-}
      MLFLOW_TRACKING_URI: http://mlflow:5000
    ports: ["127.0.0.1:8265:8265"]
    shm_size: 2gb
    volumes: ["models:/home/trainer/.cache"]
    depends_on: [mlflow, store]

  worker:
    <<: *ours
    command: ray start --block --address=head:6379 --num-cpus=${WORKER_CPUS:-2}
    environment: *token
    deploy: {replicas: 2}
    restart: unless-stopped
    shm_size: 2gb
    volumes: ["models:/home/trainer/.cache"]
    depends_on: [head]

  mlflow:
    <<: *ours
    command: >-
      mlflow server --host mlflow --port 5000 --workers 1 --allowed-hosts mlflow:5000,127.0.0.1:5000,localhost:5000
      --backend-store-uri sqlite:///mlflow/mlflow.db --artifacts-destination mlflow/artifacts
    environment: {MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false", MLFLOW_MODEL_CATALOG_URI: ""}
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/home/trainer/mlflow"]

  store:
    image: chrislusf/seaweedfs:4.18
    entrypoint: weed
    command: >-
      server -s3 -dir=/data -ip=store -ip.bind=store -volume.max=0 -master.volumeSizeLimitMB=1024
      -master.telemetry=false -s3.port.iceberg=0
    environment: *keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["store:/data"]

  bucket:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, -c]
    command:
      - >-
        until echo s3.bucket.list | weed shell -master=store:9333 | grep -w runs;
        do echo s3.bucket.create -name runs | weed shell -master=store:9333; sleep 1; done
    depends_on: [store]

volumes:
  mlflow:
  models:
  store:
