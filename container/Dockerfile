# Draftlane on one of vLLM's official images. container/build.sh chooses the image for the hardware.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0

FROM nats:2.11.4 AS nats
FROM quay.io/coreos/etcd:v3.6.1 AS etcd

FROM ${VLLM_IMAGE}
ARG BUILD=cuda

COPY --from=nats /nats-server /usr/local/bin/
COPY --from=etcd /usr/local/bin/etcd /usr/local/bin/etcdctl /usr/local/bin/

# The install is editable, so a checkout that is mounted here replaces the code without a rebuild.
WORKDIR /workspace
COPY . .
RUN python3 container/install.py "${BUILD}"

# With these, the launch scripts skip setup, and never run anything from a mounted .venv.
ENV DRAFTLANE_COMMAND=draftlane \
    PYTHON=python3

# vLLM's images start `vllm serve`.
ENTRYPOINT []
CMD ["bash"]
