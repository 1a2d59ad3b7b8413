#!/usr/bin/env bash
# Distils Qwen2.5-7B into 1.5B, on 1 H100.  Usage: [sbatch] qwen2.5-distil.sh [--plan] [key=value ...]
#SBATCH --nodes=1 --gpus-per-node=1 --ntasks-per-node=1 --cpus-per-task=16 --mem=128G
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
root=${HYBRID3D_ROOT:-$(dirname "$0")/..}
[ -e "$root/scripts/recipe.sh" ] || root=${SLURM_SUBMIT_DIR-.} # sbatch runs a copy of this file
exec "$root/scripts/recipe.sh" qwen2.5-distil "$@"
