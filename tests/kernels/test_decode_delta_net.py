"""The decode step's Gated DeltaNet, a token at a time, against transformers' on whole sequences."""

import pytest
import torch
import transformers
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from hybrid3d.kernels.decode import delta_net
from hybrid3d.kernels.decode.kv_cache import Rows
from tests.kernels.tensors import DEVICE, assert_near, ints

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SHAPE = {
    "hidden_size": 24,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 64,
}


def plain_layer(interleaved, **shape):
    """Return transformers' layer without its output projection, and its two input matrices."""
    torch.manual_seed(0)
    if interleaved:
        layer = Qwen3NextGatedDeltaNet(transformers.Qwen3NextConfig(**SHAPE | shape), 0)
        parts = [layer.in_proj_qkvz], [layer.in_proj_ba]
    else:
        layer = Qwen3_5GatedDeltaNet(transformers.Qwen3_5TextConfig(**SHAPE | shape), 0)
        parts = [layer.in_proj_qkv, layer.in_proj_z], [layer.in_proj_b, layer.in_proj_a]
    for parameter in layer.requires_grad_(False).parameters():
        parameter.normal_(std=0.4)
    layer.out_proj = torch.nn.Identity()
    return layer.to(DEVICE), [torch.cat([each.weight for each in part]) for part in parts]


def in_two_splits(x, matrix):
    return torch.stack([a @ b.T for a, b in zip(x.chunk(2, 1), matrix.chunk(2, 1), strict=True)])


@pytest.mark.parametrize("step", [delta_net.delta_net_triton, delta_net.delta_net_torch])
@pytest.mark.parametrize(
    "interleaved, value_heads, taps", [(False, 2, 4), (False, 6, 3), (True, 4, 4)]
)
def test_tokens_one_by_one_give_the_whole_sequences_output(step, interleaved, value_heads, taps):
    """The last row is empty, and has the first one's request. Block 1 is nobody's."""
    shape = {"linear_num_value_heads": value_heads, "linear_conv_kernel_dim": taps}
    layer, matrices = plain_layer(interleaved, **shape)
    x = torch.randn(3, 6, 24, device=DEVICE)
    want = layer(x)
    tensors = layer.conv1d.weight, layer.A_log, layer.dt_bias, layer.norm.weight
    weights = delta_net.DeltaNetWeights(*tensors, 1e-6, 2 if interleaved else 1)
    channels = len(layer.conv1d.weight)
    pages = x.new_zeros(3, (taps - 1) * channels + value_heads * 64 * 128 + 64)
    pages[1] = torch.nan
    history, recurrent, _ = pages.tensor_split([(taps - 1) * channels, -64], 1)
    states = delta_net.States(history.view(3, -1, channels), recurrent.view(3, -1, 64, 128))
    for token in range(6):
        rows = Rows(ints([token + 1, token + 1, 0]), ints([1, 0, 1]), ints([[0, 1], [2, 1]]))
        sums = [in_two_splits(x[:, token], matrix) for matrix in matrices]
        found = step(*sums, weights, rows, states)
        assert_near(found[:2], want[:2, token], 1e-2 if DEVICE == "cuda" else 1e-4)
        assert not found[2].any()
    assert pages[1].isnan().all() and not pages[::2, -64:].any()
