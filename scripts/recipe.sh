#!/usr/bin/env bash
# Run configs/NAME.yaml, here or in this Slurm job.  Usage: recipe.sh NAME [--plan] [key=value ...]
set -euo pipefail
# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/setup.sh"
config=$root/configs/${1:?name a template in configs/}.yaml
shift
rest=()
for word in "$@"; do [ "$word" = --plan ] || rest+=("$word"); done
if [ ${#rest[@]} != $# ]; then
  exec hybrid3d plan "$config" "${rest[@]}"
elif [ -n "${SLURM_JOB_ID-}" ] && [ -z "${SLURM_STEP_ID-}" ]; then
  exec "$root/scripts/slurm/run.sh" "$config" "$@"
fi
exec hybrid3d train "$config" "$@"
