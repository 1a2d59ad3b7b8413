"""These scripts time TRL and verl on the workload of `hybrid3d bench grpo-1.5b`."""

import os

# transformers reads this on import. It would download kernels where the peers use Liger's.
os.environ.setdefault("USE_HUB_KERNELS", "0")
