# docker build --target cpu -t meanflow-serve:cpu .
# docker build --target gpu -t meanflow-serve:gpu .
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.08-py3

# Installs Triton from NVIDIA's wheel. A standalone gateway also uses this image.
FROM python:3.12-slim-bookworm AS cpu
# The CPU index avoids the gigabytes of CUDA libraries that PyPI's PyTorch depends on.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN apt-get update && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home --uid 10001 meanflow
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 MEANFLOW_HOST=0.0.0.0
COPY . /opt/source
RUN python3 -m venv /opt/venv \
    && pip install --index-url "$TORCH_INDEX" --requirement /opt/source/constraints.txt \
    && pip install /opt/source
USER 10001
WORKDIR /home/meanflow
EXPOSE 8000 8001
# The start period allows for the export on first startup.
HEALTHCHECK --interval=10s --start-period=15m CMD ["python3", "/opt/source/deploy/healthcheck.py"]
ENTRYPOINT ["tini", "--", "meanflow"]
CMD ["serve"]

# Includes the native TensorRT and ONNX Runtime backends. Plans are built at startup, for the local GPU.
# Requires NVIDIA driver 580 or later, or a data center GPU that supports CUDA forward compatibility.
FROM ${TRITON_IMAGE} AS gpu
# The torch engine compiles with gcc and Python's headers.
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home --uid 10001 meanflow
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 MEANFLOW_HOST=0.0.0.0
COPY . /opt/source
# The native backend loads only plans built by the image's TensorRT version. If PyPI lacks that
# version, the latest is installed instead, and the Python backend runs its plans.
RUN python3 -m venv /opt/venv \
    && pip install --constraint /opt/source/constraints.txt /opt/source \
    && { pip install "tensorrt==${TRT_VERSION%%[-+]*}" || pip install tensorrt; }
USER 10001
WORKDIR /home/meanflow
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --start-period=15m CMD ["python3", "/opt/source/deploy/healthcheck.py"]
# NVIDIA's entry point sets up forward compatibility with an older driver, then runs the command.
ENTRYPOINT ["tini", "--", "/opt/nvidia/nvidia_entrypoint.sh", "meanflow"]
CMD ["serve"]
