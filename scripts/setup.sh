# shellcheck shell=bash
# Sourced by the other scripts: makes .venv at the checkout's root, if needed, and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

if [ ! -x "$venv/bin/pip" ]; then
  supported='import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])'
  for python in python3 python3.12 python3.11 ""; do
    if [ -z "$python" ]; then
      echo "hybrid3d needs Python 3.11 or 3.12 on the PATH" >&2
      exit 1
    fi
    "$python" -c "$supported" 2>/dev/null && break
  done
  "$python" -m venv "$venv"
fi

if ! cmp -s "$root/pyproject.toml" "$venv/installed.toml"; then
  echo "Installing hybrid3d and its dependencies into $venv (about 8 GB)" >&2
  "$venv/bin/pip" install --quiet uv
  "$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" \
    --editable "${root}[dev]"
  cp "$root/pyproject.toml" "$venv/installed.toml"
fi

export PATH="$venv/bin:$PATH"
