# One image for the head, the workers, the scheduler and the console. docs/kubernetes.md has the steps.
# PyTorch's wheels bring CUDA with them, so a node needs only NVIDIA's driver, 580 or later.
FROM python:3.11-slim

# torch.compile and DeepSpeed call a compiler. KubeRay's probes may call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY raytrain /src/raytrain
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src && rm -rf /src

RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
