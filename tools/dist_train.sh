#!/usr/bin/env bash
# Usage: tools/dist_train.sh CONFIG PROCESSES [arguments of `mmtiny train`]
# For multiple nodes, run it on each with NNODES, NODE_RANK, MASTER_ADDR and optionally PORT.
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
    --nproc-per-node "${2:?usage: $0 CONFIG PROCESSES [arguments]}" \
    -m -- mmtiny train "$1" --launcher pytorch "${@:3}"
