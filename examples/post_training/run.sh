#!/usr/bin/env bash
# SFT, then GRPO with LoRA, then a merged export, with the held-out accuracy after each stage.
set -euo pipefail
here=$(dirname "$0")
runs=checkpoints/hybrid3d

accuracy() {
  echo "Held-out accuracy of $1:"
  hybrid3d eval "$here/grpo-lora.yaml" "actor_rollout_ref.model.path=$1" | grep acc/mean
}

accuracy HuggingFaceTB/SmolLM2-135M-Instruct
hybrid3d sft "$here/sft.yaml"
accuracy $runs/sums-sft/global_step_2
hybrid3d train "$here/grpo-lora.yaml"
rm -rf $runs/sums-lora/merged
hybrid3d export --merge $runs/sums-lora/global_step_8 $runs/sums-lora/merged
accuracy $runs/sums-lora/merged
