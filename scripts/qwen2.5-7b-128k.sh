#!/usr/bin/env bash
# GRPO on Qwen2.5-7B-Instruct, on 8 H100s.  Usage: [sbatch] qwen2.5-7b-128k.sh [--plan] [key=value ...]
#SBATCH --nodes=1 --gpus-per-node=8 --ntasks-per-node=1 --exclusive --mem=0
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
root=${HYBRID3D_ROOT:-$(dirname "$0")/..}
[ -e "$root/scripts/recipe.sh" ] || root=${SLURM_SUBMIT_DIR-.} # sbatch runs a copy of this file
exec "$root/scripts/recipe.sh" qwen2.5-7b-128k "$@"
