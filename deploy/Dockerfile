# From the repository's root: docker build -f deploy/Dockerfile --target cpu|cuda|train -t demur:TAG .
FROM python:3.11-slim-bookworm AS base
WORKDIR /opt/demur
COPY . /opt/demur/source
ENV PATH=/opt/demur/env/bin:$PATH PYTHONDONTWRITEBYTECODE=1 PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/demur/env
RUN pip install --constraint source/requirements-dev.txt "./source[postgres]"
# Listening beyond loopback needs DEMUR_API_KEYS, or DEMUR_NO_AUTH=1.
ENV DEMUR_HOST=0.0.0.0 DEMUR_MODELS=/opt/demur/models
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["python", "-c", "import os, urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:%s/health/live' % os.environ.get('DEMUR_PORT', 8000))"]
ENTRYPOINT ["demur"]
CMD ["serve"]

# CUDA and cuDNN come as wheels, and the NVIDIA runtime brings the driver.
FROM base AS cuda
RUN pip install --constraint source/requirements-dev.txt "./source[gpu]"
ENV DEMUR_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

# The only image with torch.
FROM base AS train
RUN pip install --constraint source/requirements-dev.txt "./source[vision]"
ENV HOME=/tmp USER=demur NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# There is no C compiler for torch's Triton kernels. demur turns them off, but other scripts do not.
ENV TORCH_DISABLE_NATIVE_JIT=1
HEALTHCHECK NONE
USER 10001:10001
CMD ["--help"]

FROM base AS cpu
ENV DEMUR_DEVICE=cpu
USER 10001:10001
