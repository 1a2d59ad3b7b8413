#!/usr/bin/env bash
# Train on all nodes of this Slurm allocation.  Usage: run.sh [CONFIG.yaml] [key=value ...]
# A batch script should `exec` this, so that it gets the job's signals. See docs/clusters.md.
set -euo pipefail

say() { echo "hybrid3d: $*" >&2; }

# USR1 warns of the time limit. TERM and INT overrule it: a job that is cancelled must stay so.
heard='' stop=''
hear() {
  case $heard in TERM | INT) return 0 ;; esac
  heard=$1
  if [ -n "$stop" ]; then
    say "got SIG$heard: stopping after this step and a save"
    touch "$stop" || true
  fi
}
trap 'hear USR1' USR1
trap 'hear TERM' TERM
trap 'hear INT' INT

if [ -z "${SLURM_JOB_ID-}" ]; then
  say "error: run.sh needs a Slurm allocation: use sbatch or salloc"
  exit 2
fi

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=${here%/scripts/slurm}
python=$root/.venv/bin/python
if [ -x "$python" ]; then
  export PATH=$root/.venv/bin:$PATH
elif ! python=$(command -v python || command -v python3); then
  say "error: there is no $root/.venv, and no python on the PATH"
  exit 2
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
# shellcheck source=scripts/slurm/nccl.sh
. "$here/nccl.sh"

# A run that finds this name in its output folder goes on from there, whatever its resume_mode.
if [ "${ENVIRONMENT-}" = BATCH ]; then
  batch=true run=$(printf '%s\0' "$@" | cksum | cut -d' ' -f1)
else
  batch=false run=$(date +%s%N)
fi
export HYBRID3D_JOB=$SLURM_JOB_ID-$run

checked=$("$python" "$here/check.py" "$@")
ranks=${checked%% *} folder=${checked#* }
nodes=$SLURM_JOB_NUM_NODES
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
endpoint=${MASTER_ADDR:-$first}:${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

checkpoints() { stat -c '%n %y' -- "$folder"/global_step_* 2>/dev/null || true; }
before=$(checkpoints)
rm -f -- "$folder/STOP" # left by a job that was killed, it would end this one at once
stop=$folder/STOP
case $heard in
  USR1) touch "$stop" ;;
  ?*) exit $((128 + $(kill -l "$heard"))) ;;
esac

# torchrun would retry bad input too. A rank that meets it makes this file.
export HYBRID3D_REFUSED=$folder/.refused-$SLURM_JOB_ID
rm -f -- "$HYBRID3D_REFUSED"

say "job $SLURM_JOB_ID, start $((${SLURM_RESTART_COUNT:-0} + 1)): $nodes x $ranks ranks, into $folder"
srun --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 --cpu-bind=none --export=ALL \
  --kill-on-bad-exit=1 --wait=0 "$here/node.sh" "$python" "$ranks" "$endpoint" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
  [ ! -e "$HYBRID3D_REFUSED" ] || kill -TERM "$step" 2>/dev/null || true
  sleep 0.5 || true
done
status=0
wait "$step" || status=$?
if [ -e "$HYBRID3D_REFUSED" ]; then
  rm -f -- "$HYBRID3D_REFUSED"
  exit 2
fi

# The ranks delete the file when they obey it. If it is still there, they ended for another reason.
stop=''
if [ -e "$folder/STOP" ]; then
  rm -f -- "$folder/STOP"
  heard=''
fi
if [ "$status" = 0 ] && [ -z "$heard" ]; then
  exit 0
fi

# Slurm does not requeue a preempted job that ends within its grace time.
in_grace_time() {
  local job
  job=$(scontrol show job "$SLURM_JOB_ID")
  [[ $job = *" JobState=RUNNING "* && $job = *" PreemptTime="[0-9]* ]]
}

if $batch && in_grace_time; then
  say "preempted; requeueing job $SLURM_JOB_ID"
elif [ "$status" != 0 ]; then
  exit "$status"
elif [ "$heard" != USR1 ] || ! $batch; then
  exit $((128 + $(kill -l "$heard")))
elif [ "$(checkpoints)" = "$before" ]; then
  say "error: not requeued, as no step was made before the signal; raise --time or lower --signal"
  exit 1
else
  say "saved; requeueing job $SLURM_JOB_ID"
fi
scontrol requeue "$SLURM_JOB_ID"
