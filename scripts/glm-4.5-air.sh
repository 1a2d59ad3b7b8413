#!/usr/bin/env bash
# GRPO on GLM-4.5-Air, on 64 H100s.  Usage: [sbatch] glm-4.5-air.sh [--plan] [key=value ...]
#SBATCH --nodes=8 --gpus-per-node=8 --ntasks-per-node=1 --exclusive --mem=0
#SBATCH --signal=B:USR1@600 --requeue --open-mode=append
root=${HYBRID3D_ROOT:-$(dirname "$0")/..}
[ -e "$root/scripts/recipe.sh" ] || root=${SLURM_SUBMIT_DIR-.} # sbatch runs a copy of this file
exec "$root/scripts/recipe.sh" glm-4.5-air "$@"
