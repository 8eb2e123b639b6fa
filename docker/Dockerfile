# From the project's root:
#   docker build -f docker/Dockerfile --target cpu -t lora-orchestrator:cpu .
# The target `cuda` needs only the host's NVIDIA driver, since torch's wheels bring the rest of CUDA.

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
# Triton compiles its launchers at run time, and KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*
# Without ray_bootstrap_config.yaml, Ray's head queries the clouds' metadata addresses.
RUN useradd --create-home --uid 1000 trainer \
    && echo '{}' > /home/trainer/ray_bootstrap_config.yaml \
    && install -d -o trainer /home/trainer/.cache /home/trainer/mlflow
COPY constraints.txt /src/

FROM base AS cpu
# The version comes from PIP_CONSTRAINT.
# hadolint ignore=DL3013
RUN pip install torch --index-url https://download.pytorch.org/whl/cpu --no-deps
COPY . /src
RUN pip install '/src[bitsandbytes,serve,tensorboard,wandb]'
USER 1000
WORKDIR /home/trainer
CMD ["orchestrator", "--help"]

FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# hadolint ignore=DL3013
RUN pip install torch
COPY . /src
RUN pip install '/src[bitsandbytes,serve,tensorboard,wandb]'
USER 1000
WORKDIR /home/trainer
CMD ["orchestrator", "--help"]
