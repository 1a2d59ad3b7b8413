"""The GPU's path of LoRA on routed experts, against merged weights, at ranks that align badly.

Without a GPU, a rank takes its tensors for a GPU's. Triton then interprets vLLM's kernel, and
torch's `grouped_mm` checks the same strides as on a GPU.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from hybrid3d.models.pieces import ParamShard
from tests import ranks

pytestmark = pytest.mark.ranks
ON_EITHER = pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
EXPERTS, TOP_K, HIDDEN, WIDTH, SCALE = 8, 2, 48, 32, 1.5


def draw(*shape, device, dtype):
    return (torch.randn(shape) * shape[-1] ** -0.5).to(device, dtype)


def error(got, want):
    return ((got.float() - want).norm() / want.norm()).item()


def align(ids, count, block, sorted_ids, block_experts, total, expert_map, _):
    """Do what vLLM's CUDA kernel `moe_align_block_size` does."""
    ids = ids.flatten()
    local = ids if expert_map is None else expert_map[ids]
    sorted_ids.fill_(len(ids))
    at = 0
    for expert in range(count):
        for routes in (local == expert).nonzero()[:, 0].split(block):
            if len(routes):
                sorted_ids[at : at + len(routes)] = routes
                block_experts[at // block] = expert
                at += block
    total.fill_(at)


def sum_routes(routes, output, ids=None, expert_map=None):
    """Do what vLLM's CUDA kernel `moe_sum` does."""
    if expert_map is not None:
        routes = torch.where(expert_map[ids][..., None] < 0, 0, routes)
    output.copy_(routes.sum(1))


def swiglu(both):
    gate, up = both.chunk(2, dim=-1)
    return F.silu(gate) * up


def triton_experts(local, device, dtype):
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    settings = config.FusedMoEConfig(
        *(EXPERTS, TOP_K, HIDDEN, WIDTH, local, EXPERTS, MoEActivation.SILU, device),
        config.RoutingMethodType.Renormalize,
        config.FusedMoEParallelConfig.make_no_parallel(),
        dtype,
    )
    return TritonExperts(settings, config.FUSED_MOE_UNQUANTIZED_CONFIG)


def generation_error(rank, tokens, local, device, dtype):
    """This rank has the last `local` experts. A GPU replays a graph, after the adapters change."""
    from hybrid3d.rollout.vllm.expert_lora import ExpertAdapters, Matrices

    like = {"device": device, "dtype": dtype}
    w1, w2 = draw(local, 2 * WIDTH, HIDDEN, **like), draw(local, HIDDEN, WIDTH, **like)
    first, down = (
        Matrices(draw(local, rank, w.shape[2], **like), draw(local, w.shape[1], rank, **like))
        for w in (w1, w2)
    )
    experts = triton_experts(local, device, dtype)
    method = SimpleNamespace(moe_kernel=SimpleNamespace(fused_experts=experts))
    layer = SimpleNamespace(quant_method=method, global_num_experts=EXPERTS)
    ExpertAdapters(SCALE, first, down).attach(layer)

    x = torch.randn(tokens, HIDDEN, **like)
    weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)
    places = (torch.arange(EXPERTS, device=device) - (EXPERTS - local)).clamp(min=-1).int()
    output = torch.empty_like(x)
    workspaces = torch.full((2, tokens * TOP_K * 2 * WIDTH), torch.nan, **like)
    routing = weights, ids.int(), experts.moe_config.activation, EXPERTS
    expert_map = places if local < EXPERTS else None

    def run():
        experts.apply(output, x, w1, w2, *routing, expert_map, None, None, *workspaces, None, False)

    run()
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        first.b.neg_()
        down.a.neg_()
        graph.replay()

    w1, w2 = (w.float() + SCALE * b.float() @ a.float() for w, (a, b) in ((w1, first), (w2, down)))
    want = torch.zeros(tokens, HIDDEN, device=device)
    for token, choice in (places[ids] >= 0).nonzero():
        own = places[ids[token, choice]]
        want[token] += weights[token, choice] * (w2[own] @ swiglu(w1[own] @ x[token].float()))
    return error(output, want)


def generation_errors(world):
    from vllm import _custom_ops

    torch.manual_seed(0)
    on_gpu = world.device.type == "cuda"
    if not on_gpu:
        torch.Tensor.is_cuda = True
        _custom_ops.moe_align_block_size = align
        _custom_ops.moe_sum = sum_routes
        torch.ops._C.silu_and_mul = lambda output, both: output.copy_(swiglu(both))
    dtype = torch.bfloat16 if on_gpu else torch.float32
    # vLLM does not sort the routes of a single token.
    cases = [(4, 1, EXPERTS), (12, 19, EXPERTS), (1, 5, EXPERTS), (3, 9, EXPERTS // 2)]
    cases += [(32, 700, EXPERTS), (12, 700, EXPERTS // 2)] if on_gpu else []
    return [generation_error(*case, world.device, dtype) for case in cases]


@ON_EITHER
def test_vllms_experts_with_our_hooks_equal_merged_experts(gpu):
    (errors,) = ranks.run(1, generation_errors, gpu=gpu)
    assert all(each < (0.02 if gpu else 1e-5) for each in errors), errors


def training_error(rank, counts, device):
    from hybrid3d.training.layers.moe import ExpertAdapter

    like = {"device": device, "dtype": torch.bfloat16}
    shapes = (len(counts), rank, HIDDEN), (len(counts), WIDTH, rank)
    config = SimpleNamespace(params_dtype=torch.bfloat16)
    shards = (ParamShard("", shape, ()) for shape in shapes)
    adapter = ExpertAdapter(SCALE, *shards, config, torch.distributed.group.WORLD)
    for parameter in adapter.parameters():
        parameter.data = draw(*parameter.shape, **like)
    tokens = torch.randn(sum(counts), HIDDEN, **like, requires_grad=True)
    gradient = torch.randn(sum(counts), WIDTH, **like)
    inputs = tokens, adapter.lora_A, adapter.lora_B
    got = adapter(torch.zeros_like(gradient), tokens, torch.tensor(counts))

    x, a, b = exact = [each.detach().float().requires_grad_() for each in inputs]
    want = torch.cat([own @ w.T for own, w in zip(x.split(counts), SCALE * b @ a, strict=True)])
    ours = got, *torch.autograd.grad(got, inputs, gradient)
    theirs = want, *torch.autograd.grad(want, exact, gradient.float())
    return [error(*pair) for pair in zip(ours, theirs, strict=True)]


def training_errors(world):
    torch.manual_seed(0)
    if world.device.type != "cuda":
        torch.Tensor.is_cuda = True
    counts = [5, 0, 19, 1]
    return [each for rank in (1, 4, 12, 32) for each in training_error(rank, counts, world.device)]


@ON_EITHER
def test_grouped_products_take_adapters_of_any_rank(gpu):
    (errors,) = ranks.run(1, training_errors, gpu=gpu)
    assert all(each < 0.02 for each in errors), errors
