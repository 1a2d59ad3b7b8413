#!/usr/bin/env bash
# GRPO on Qwen3.5-35B-A3B, on 16 H100s.  Usage: [sbatch] qwen3.5-35b-a3b.sh [--plan] [key=value ...]
#SBATCH --nodes=2 --gpus-per-node=8 --ntasks-per-node=1 --exclusive --mem=0
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
root=${HYBRID3D_ROOT:-$(dirname "$0")/..}
[ -e "$root/scripts/recipe.sh" ] || root=${SLURM_SUBMIT_DIR-.} # sbatch runs a copy of this file
exec "$root/scripts/recipe.sh" qwen3.5-35b-a3b "$@"
