#!/usr/bin/env bash
# Install hybrid3d if needed, and run the tests.  Usage: test.sh [pytest arguments]
# The quick subset: test.sh -m "not ranks"
set -euo pipefail
# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/setup.sh"
cd "$root"
exec python -m pytest "$@"
