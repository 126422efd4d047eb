#!/usr/bin/env bash
# Usage: tools/dist_test.sh CONFIG CHECKPOINT PROCESSES [arguments of `mmtiny test`]
# For multiple nodes, run it on each with NNODES, NODE_RANK, MASTER_ADDR and optionally PORT.
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
    --nproc-per-node "${3:?usage: $0 CONFIG CHECKPOINT PROCESSES [arguments]}" \
    -m -- mmtiny test "$1" "$2" --launcher pytorch "${@:4}"
