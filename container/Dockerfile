# Draftlane on an engine's official image. container/build.sh chooses that image for the hardware.
# The target `workspace`, which is the default, holds this checkout. `runtime` is for Kubernetes.
ARG VLLM_IMAGE=docker.io/vllm/vllm-openai:v0.36.0
ARG BASE_IMAGE=${VLLM_IMAGE}

FROM docker.io/library/nats:2.11.4 AS nats
FROM quay.io/coreos/etcd:v3.6.1 AS etcd

# tally ignore=tally/no-unreachable-stages;reason=it is a target of its own
FROM ${BASE_IMAGE} AS runtime
ARG BUILD=cuda
ARG FRAMEWORK=vllm
USER 0

# The n-gram drafter is compiled here, and must load on nodes with other processors.
ENV NUMBA_CPU_NAME=generic
COPY . /checkout
RUN NUMBA_CACHE_DIR=/opt/draftlane/numba python3 /checkout/container/install.py "${BUILD}" "${FRAMEWORK}" --wheel \
    && install -D /checkout/container/entrypoint.sh /opt/draftlane/entrypoint.sh \
    && cp -r /checkout/launch /opt/draftlane/ \
    && install --directory --mode=1777 /cache \
    && rm -r /checkout

# Nothing is written outside /tmp and /cache, and any user id will do.
ENV USER=draftlane \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/tmp/numba \
    XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    DRAFTLANE_COMMAND=draftlane \
    DRAFTLANE_FRAMEWORK_PYTHON=python3
USER 10001:10001
WORKDIR /tmp
RUN ["draftlane", "--version"]
ENTRYPOINT ["/opt/draftlane/entrypoint.sh"]
CMD ["draftlane", "--help"]

FROM ${BASE_IMAGE} AS workspace
ARG BUILD=cuda
ARG FRAMEWORK=vllm
# tally ignore=DL3002;reason=run.sh mounts the model cache into root's home
USER 0

COPY --from=nats /nats-server /usr/local/bin/
COPY --from=etcd /usr/local/bin/etcd /usr/local/bin/etcdctl /usr/local/bin/

# The install is editable, so a checkout that is mounted here replaces the code without a rebuild.
WORKDIR /workspace
COPY . .
RUN python3 container/install.py "${BUILD}" "${FRAMEWORK}"

# With the first two, the launch scripts skip setup, and never run anything from a mounted .venv.
ENV DRAFTLANE_COMMAND=draftlane \
    PYTHON=python3 \
    DRAFTLANE_FRAMEWORK_PYTHON=python3 \
    HOME=/root

# vLLM's images start `vllm serve`.
ENTRYPOINT []
CMD ["bash"]
