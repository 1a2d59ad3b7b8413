#!/usr/bin/env bash
# SFT, and then either a reward model and PPO, or DPO.  Usage: run.sh ppo|dpo
set -euo pipefail
here=$(dirname "$0")
runs=checkpoints/hybrid3d
method=${1:-}
if [ "$method" != ppo ] && [ "$method" != dpo ]; then
  echo "usage: $0 ppo|dpo" >&2
  exit 2
fi

accuracy() {
  echo "Held-out accuracy of $1:"
  hybrid3d eval "$here/eval.yaml" --checkpoint "$1" | grep acc/mean
}

hybrid3d sft "$here/../post_training/sft.yaml"
accuracy $runs/sums-sft
if [ "$method" = ppo ]; then
  hybrid3d rm "$here/rm.yaml"
  rm -rf $runs/sums-rm/model
  hybrid3d export $runs/sums-rm $runs/sums-rm/model
  hybrid3d train "$here/ppo.yaml"
else
  hybrid3d dpo "$here/dpo.yaml"
fi
accuracy "$runs/sums-$method"
