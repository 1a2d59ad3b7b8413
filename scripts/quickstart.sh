#!/usr/bin/env bash
# Install hybrid3d if needed, and teach SmolLM2-135M to add.  Usage: quickstart.sh [key=value ...]
set -euo pipefail
# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/setup.sh"
exec hybrid3d train "$root/configs/quickstart.yaml" "$@"
