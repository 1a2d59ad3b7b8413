"""What vLLM is kept from, and what its process groups are given."""

import json
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch

from hybrid3d.config import load_config
from hybrid3d.job.decoding import asks_for_flashinfer
from hybrid3d.parallel_state.layout import GenerationLayout, Layout
from tests import ROOT, ranks

# vLLM believes in FlashInfer's compiled kernels here, as it would beside a CUDA toolkit.
BLACKWELL = """
import json, sys
from hybrid3d.startup.libraries import prepare_libraries
prepare_libraries(on_gpu=True, with_flashinfer=sys.argv[1] == "True")
from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
found = {"has_flashinfer": has_flashinfer()}
for name in "FLASHINFER", "FLASHINFER_MLA", "TRITON_ATTN", "TRITON_MLA":
    try:
        found[name] = bool(Backend[name].get_class())
    except ImportError:
        found[name] = False
print(json.dumps(found))
"""


@pytest.mark.ranks
@pytest.mark.parametrize("asked", [False, True])
def test_vllm_can_choose_flashinfer_only_if_the_user_has_asked_for_it(asked):
    env = os.environ | {"VLLM_HAS_FLASHINFER_CUBIN": "1", "TRITON_INTERPRET": "0"}
    command = sys.executable, "-c", BLACKWELL, str(asked)
    found = json.loads(subprocess.check_output(command, cwd=ROOT, env=env).splitlines()[-1])
    assert found["has_flashinfer"] == found["FLASHINFER"] == found["FLASHINFER_MLA"] == asked
    assert found["TRITON_ATTN"] and found["TRITON_MLA"]


def test_flashinfer_is_asked_for_by_a_back_ends_name_or_by_a_variable(monkeypatch):
    named = ["+actor_rollout_ref.rollout.engine_kwargs.vllm.attention_backend=FLASHINFER"]
    assert asks_for_flashinfer(load_config(named).rollout)
    for value in "0", "1":
        monkeypatch.setenv("VLLM_ALLREDUCE_USE_FLASHINFER", value)
        assert asks_for_flashinfer(load_config([]).rollout) == (value == "1")


def limits_of_vllms_groups(world):
    from vllm.distributed import get_dp_group, get_ep_group, get_tp_group

    from hybrid3d.rollout.vllm.groups import make_groups

    world.timeout = timedelta(seconds=77)
    make_groups(GenerationLayout(1, Layout(2, 1, (1,)), True, dp=2), world, peer_access=False)
    groups = get_tp_group(), get_dp_group(), get_ep_group()
    cpu = torch.device("cpu")
    return {group.device_group._get_backend(cpu).options._timeout for group in groups}


@pytest.mark.ranks
def test_vllms_groups_wait_as_long_as_nccl_timeout_says():
    assert ranks.run(2, limits_of_vllms_groups) == [{timedelta(seconds=77)}] * 2
