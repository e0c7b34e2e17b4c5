# An image for a CUDA cluster. torch's wheels include CUDA and NCCL, so the host needs only a driver.
#
#   docker build --tag megatron-ext .
#   docker run --gpus all --ipc host --network host --device /dev/infiniband \
#       --ulimit memlock=-1 --volume /data:/data megatron-ext \
#       examples/bert_340m.sh /data/corpus.jsonl /data/checkpoints
FROM python:3.14-slim-bookworm

# Triton and torch.compile need g++, and NCCL needs the ibverbs packages for InfiniBand.
# Debian keeps one version of each package, so a pin would break at its next security update.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/megatron-ext
# Install torch in a separate layer, which stays cached when the code changes.
COPY constraints.txt ./
RUN pip install --no-cache-dir --requirement constraints.txt

COPY LICENSE README.md pyproject.toml setup.py pretrain_*.py ./
COPY megatron_ext megatron_ext
COPY examples examples
COPY tools tools
RUN pip install --no-cache-dir --constraint constraints.txt .

CMD ["megatron-ext", "--help"]
