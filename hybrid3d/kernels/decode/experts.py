"""Routed experts for so few rows that hardly any two of them share an expert.

A route is a row with one of its experts, and each route reads that expert's weights for itself.
So nothing is sorted, and the routes' outputs are the partial sums that the next norm adds up.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid3d.kernels import swiglu
from hybrid3d.kernels.decode import overlap
from hybrid3d.kernels.decode.linear import DEEP, FEWEST_ROWS, TILE_COLUMNS, load_sum, products
from hybrid3d.kernels.decode.overlap import wait_for_previous_kernel
from hybrid3d.kernels.dispatch import by_device

STAGES = {False: 4, True: 3}  # by whether the layer is gated. An SM then holds several programs.
_CLAMP = tl.constexpr(swiglu.CLAMP)
_SIGMOID_SCALE = tl.constexpr(swiglu.SIGMOID_SCALE)


class Routes(NamedTuple):
    """Holds each row's experts, best first, and their weights. Both are [top k, rows]."""

    experts: Tensor
    weights: Tensor


class ExpertWeights(NamedTuple):
    """Holds the experts' stacked tensors."""

    gate_and_up: Tensor  # [experts, 2 × width, hidden]
    down: Tensor  # [experts, hidden, width]
    gate_and_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    clamped: bool = False  # gpt-oss's SwiGLU, whose rows of gate and up alternate


@triton.jit
def _route_kernel(
    sums, chosen, weights, experts,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, rows, expert = tl.program_id(0), tl.num_programs(0), tl.arange(0, EXPERTS)
    wait_for_previous_kernel(PDL)
    logits = load_sum(sums + row * experts + expert, expert < experts, rows * experts, SPLITS)
    logits = tl.where(expert < experts, logits, -float("inf"))
    scores = tl.exp(logits - tl.max(logits))
    place = tl.full([EXPERTS], -1, tl.int32)
    for index in tl.static_range(TOP_K):
        best = tl.argmax(tl.where(place < 0, logits, -float("inf")), 0)
        best = tl.minimum(best, experts - 1)  # Even a row of NaN gets experts that exist.
        tl.store(chosen + index * rows + row, best)
        place = tl.where(expert == best, index, place)
    total = tl.sum(tl.where(place >= 0, scores, 0) if NORMALIZE else scores)
    tl.store(weights + place * rows + row, scores / total, place >= 0)


def route_triton(sums: Tensor, top_k: int, normalize: bool) -> Routes:
    """Choose the top k of a softmax over the router's partial sums, [splits, rows, experts]."""
    splits, rows, experts = sums.shape
    weights = sums.new_empty(top_k, rows, dtype=torch.float32)
    chosen = torch.empty_like(weights, dtype=torch.int32)
    _route_kernel[(rows,)](
        sums, chosen, weights, experts, triton.next_power_of_2(experts), top_k, normalize, splits,
        num_warps=1, **overlap.options(sums[0]),
    )  # fmt: skip
    return Routes(chosen, weights)


def route_torch(sums: Tensor, top_k: int, normalize: bool) -> Routes:
    weights, chosen = sums.float().sum(0).softmax(1).topk(top_k)
    if normalize:
        weights = weights / weights.sum(1, keepdim=True)
    return Routes(chosen.T, weights.T)


@triton.jit(do_not_specialize=["input_rows"])
def _expert_kernel(
    x, weight, bias, chosen, route_weights, out, input_rows, width, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr,
    CLAMPED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    route, row = tl.program_id(1), tl.arange(0, ROWS)  # A route uses only the first row.
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    own_row = tl.minimum(column, width - 1)
    if GATED:  # This waits for the routes, so the second layer can read them at once.
        wait_for_previous_kernel(PDL)
    expert = tl.load(chosen + route).to(tl.int64)
    weight_row = expert * width + own_row
    up_rows = 0
    if CLAMPED:
        weight_row *= 2
        up_rows = 1
    elif GATED:
        weight_row += expert * width
        up_rows = width
    inputs = x + (route % input_rows + row) * depth
    weights = weight + weight_row * depth
    if bias is not None:
        biases = tl.load(bias + weight_row)[:, None]
        up_biases = tl.load(bias + weight_row + up_rows)[:, None]
    if not GATED:
        route_weight = tl.load(route_weights + route)
        wait_for_previous_kernel(PDL)
    total, up = products(inputs, row == 0, weights, up_rows * depth, 0, depth, DEPTH, GATED)
    if bias is not None:
        total += biases
        up += up_biases
    if CLAMPED:
        gate = tl.minimum(total, _CLAMP)
        total = (tl.clamp(up, -_CLAMP, _CLAMP) + 1) * gate * tl.sigmoid(gate * _SIGMOID_SCALE)
    elif GATED:
        total = total * tl.sigmoid(total) * up
    else:
        total *= route_weight
    targets = out + (route + row[None, :]) * width + column[:, None]
    tl.store(targets, total, (row[None, :] == 0) & (column[:, None] < width))


def _multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routes: Routes,
    out: Tensor,
    gated: bool = False,
    clamped: bool = False,
) -> None:
    """Fill `out`, [routes, width]. `x` has each row if the layer is gated, and else each route."""
    count, width = out.shape
    _expert_kernel[triton.cdiv(width, TILE_COLUMNS), count](
        x, weight, bias, *routes, out, len(x), width, x.shape[1], FEWEST_ROWS, TILE_COLUMNS,
        DEEP, gated, clamped, num_stages=STAGES[gated], **overlap.options(x),
    )  # fmt: skip


def apply_experts_triton(x: Tensor, weights: ExpertWeights, routes: Routes) -> Tensor:
    """Return each route's weighted output, as partial sums of [top k, rows, hidden]."""
    _, hidden, width = weights.down.shape
    inner = x.new_empty(routes.experts.numel(), width)
    _multiply(
        x, weights.gate_and_up, weights.gate_and_up_bias, routes, inner, True, weights.clamped
    )
    out = x.new_empty(len(inner), hidden, dtype=torch.float32)
    _multiply(inner, weights.down, weights.down_bias, routes, out)
    return out.unflatten(0, routes.experts.shape)


def apply_experts_torch(x: Tensor, weights: ExpertWeights, routes: Routes) -> Tensor:
    def linear(inputs: Tensor, matrices: Tensor, biases: Tensor | None) -> Tensor:
        product = (matrices[routes.experts] @ inputs[..., None])[..., 0]
        return product if biases is None else product + biases[routes.experts]

    both = linear(x, weights.gate_and_up, weights.gate_and_up_bias)
    inner = swiglu.clamped_swiglu(both) if weights.clamped else swiglu.swiglu_fwd_torch(both)
    return linear(inner, weights.down, weights.down_bias) * routes.weights[..., None]


route = by_device(cpu=route_torch, gpu=route_triton)
apply_experts = by_device(cpu=apply_experts_torch, gpu=apply_experts_triton)
