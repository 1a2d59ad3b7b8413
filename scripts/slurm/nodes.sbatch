#!/usr/bin/env bash
# Train on several nodes.  Usage: sbatch [options] nodes.sbatch [CONFIG.yaml] [key=value ...]
#SBATCH --job-name=hybrid3d
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# sbatch runs a copy of this file, so the checkout has to be looked for.
original=$(scontrol show job "${SLURM_JOB_ID:?submit this with sbatch}" |
  sed -n 's|^ *Command=\(.*\)/[^/]*\.sbatch.*|\1/../..|p')
for root in "${HYBRID3D_ROOT:-$original}" "${HYBRID3D_ROOT:-${SLURM_SUBMIT_DIR-}}"; do
  [ -x "$root/scripts/slurm/run.sh" ] && exec "$root/scripts/slurm/run.sh" "$@"
done
echo "hybrid3d: error: no scripts/slurm/run.sh in $root; set HYBRID3D_ROOT to the checkout" >&2
exit 2
