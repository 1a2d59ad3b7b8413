"""The stand-ins for CUDA leave the rest of torch as it is."""

import subprocess
import sys

PROGRAM = """
import torch
from hybrid3d.cpu import torch_shim
torch_shim.install()
with torch.device("meta"):
    print(*(make([1]).device for make in (torch.zeros, torch.ones, torch.tensor)))
"""


def test_new_tensors_follow_a_default_device_that_is_first_set_after_the_shim():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["meta meta meta"], done.stderr
