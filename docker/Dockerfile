# Python 3.11, torch 2.7.1 and torchvision 0.22.1: the last releases for CUDA 11.8.
# VisualGLM's stack takes `devel`, because DeepSpeed and SwissArmyTransformer compile their optimisers on first use.
ARG BASE=runtime
FROM pytorch/pytorch:2.7.1-cuda11.8-cudnn9-${BASE}

ARG PINS=docker/requirements.txt
WORKDIR /opt/gpucache
COPY ${PINS} pins.txt
RUN pip install --no-cache-dir --requirement pins.txt
COPY . .
RUN pip install --no-cache-dir --no-deps . \
    && useradd --create-home --uid 1000 trainer \
    && chmod 1777 /home/trainer

# HOME is writable by any user ID, so that `docker run --user` can match the host's.
ENV HOME=/home/trainer USER=trainer NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
USER 1000
WORKDIR /workspace
CMD ["gpucache", "doctor"]
