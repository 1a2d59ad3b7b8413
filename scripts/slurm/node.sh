#!/usr/bin/env bash
# One node's torchrun, started by run.sh.  Usage: node.sh PYTHON RANKS HOST:PORT [ARGUMENT ...]
set -euo pipefail
python=$1 ranks=$2 endpoint=$3
shift 3

# torchrun would give each rank one thread; this is the share that a rank takes by itself.
threads=$(($(nproc) / ranks))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((threads < 1 ? 1 : threads > 16 ? 16 : threads))}

# Slurm passes on the submitting shell's limits. Hundreds of ranks need more open files, and
# InfiniBand needs more locked memory.
ulimit -Sn "$(ulimit -Hn)"
ulimit -Sl "$(ulimit -Hl)"

# The store that torchrun shares with the ranks outlives a restart, with the dead ranks' addresses.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# The default number of restarts is enough for every fallback (MOST_RESTARTS in hybrid3d/launch.py).
options=(
  --nnodes="$SLURM_STEP_NUM_NODES" --nproc-per-node="$ranks"
  --max-restarts="${HYBRID3D_MAX_RESTARTS:-12}" --rdzv-backend=c10d --rdzv-id="$HYBRID3D_JOB"
  "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"
)
if [ "$SLURM_STEP_NUM_NODES" = 1 ]; then
  # Meet in files, because torch's TCP store listens on every interface, whatever host it is given.
  meeting=$(mktemp -d --tmpdir "hybrid3d-meeting-XXXXXX")
  export HYBRID3D_RENDEZVOUS=file://$meeting/ranks
  options+=(--rdzv-conf=store_type=file --rdzv-endpoint="$meeting/torchrun" --local-addr=127.0.0.1)
  trap 'rm -rf "$meeting"' EXIT
else
  options+=(--rdzv-endpoint="$endpoint" --local-addr="$SLURMD_NODENAME")
  options+=(--rdzv-conf="is_host=$((SLURM_NODEID == 0)),read_timeout=600")
fi

# Slurm signals torchrun and the ranks too. The task must last until they have saved.
trap : TERM INT USR1
# torchrun reads each argument as a template, in which $$ stands for $.
"$python" -m torch.distributed.run "${options[@]}" -m hybrid3d.main_ppo "${@//\$/\$\$}"
