#!/usr/bin/env bash
# Install hybrid3d if needed, and run the tests.  Usage: test.sh [pytest arguments]
# The quick subset: test.sh -m "not ranks"
set -euo pipefail
# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/setup.sh"
cd "$root"

# The tests read the real chat templates in TRL's wheel, and compare with the renderers package.
# These need none of their dependencies, and stay off the import path.
packages=(trl==1.21.0 renderers==0.1.12 prime-pydantic-config==0.4.3)
if [ "$(cat "$venv/test-packages/installed.txt" 2>/dev/null)" != "${packages[*]}" ]; then
  uv pip install --quiet --python "$venv/bin/python" --no-deps --target "$venv/test-packages" \
    "${packages[@]}"
  echo "${packages[*]}" > "$venv/test-packages/installed.txt"
fi

# OpenEnv and verifiers each pin another mcp than ours, so each has a Python of its own.
# verifiers 0.4.0 allows releases of renderers that it cannot import.
for listed in openenv==0.10.0 "verifiers[openenv]==0.4.0 renderers==0.1.12"; do
  folder=$venv/adapters/${listed%%[=[]*}
  if [ "$(cat "$folder/installed.txt" 2>/dev/null)" != "$listed" ]; then
    read -ra requirements <<< "$listed"
    uv venv --quiet --clear --python "$venv/bin/python" "$folder"
    uv pip install --quiet --python "$folder/bin/python" "${requirements[@]}"
    echo "$listed" > "$folder/installed.txt"
  fi
done
exec python -m pytest "$@"
