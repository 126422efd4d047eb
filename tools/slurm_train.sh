#!/usr/bin/env bash
# Usage: tools/slurm_train.sh PARTITION JOB_NAME CONFIG WORK_DIR [arguments of `mmtiny train`]
# GPUS, GPUS_PER_NODE, CPUS_PER_TASK and SRUN_ARGS configure the allocation, as in MMDetection.
work_dir=${4:?usage: $0 PARTITION JOB_NAME CONFIG WORK_DIR [arguments]}
gpus=${GPUS:-8}
gpus_per_node=${GPUS_PER_NODE:-$((gpus < 8 ? gpus : 8))}
read -r -a srun_arguments <<< "${SRUN_ARGS:-}"
exec srun --partition "$1" --job-name "$2" --kill-on-bad-exit=1 \
    --ntasks "$gpus" --ntasks-per-node "$gpus_per_node" --gres "gpu:$gpus_per_node" \
    --cpus-per-task "${CPUS_PER_TASK:-5}" "${srun_arguments[@]}" \
    "${PYTHON:-python}" -u -m mmtiny train "$3" --work-dir "$work_dir" --launcher slurm "${@:5}"
