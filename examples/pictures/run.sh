#!/usr/bin/env bash
# Draws pictures and trains on them, from the checkout's root.  Usage: run.sh [--shuffled]
set -euo pipefail
python examples/pictures/draw.py checkpoints/hybrid3d/parts "$@"
hybrid3d train examples/pictures/grpo.yaml
