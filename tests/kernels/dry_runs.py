"""Calls the kernels' wrappers as training and decoding do, on meta tensors of real models' shapes.

`python -m tests.kernels.dry_runs L40S` compiles what they launch for that GPU, and prints what each
variant needs of it.
"""

import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import triton

from hybrid3d.kernels import (
    adamw,
    attention,
    convolution,
    gated_mlp,
    log_probs,
    rms_norm,
    rope,
    sampling,
    swiglu,
)
from hybrid3d.kernels.attention_tiles import Tiling, tiles
from hybrid3d.kernels.decode import attention as decode_attention
from hybrid3d.kernels.decode import chunks, delta_net, experts, kv_cache, linear, ngrams, norm
from hybrid3d.kernels.decode.fp8 import FP8, Fp8Format
from hybrid3d.kernels.decode.linear import MAX_SPLIT_ROWS
from hybrid3d.kernels.decode.low_rank import LowRank
from tests.kernels import absent_gpu

TOKENS, BLOCK_SIZE = 256, 16
bf16 = partial(torch.empty, dtype=torch.bfloat16, device="meta")
fp32 = partial(torch.empty, dtype=torch.float32, device="meta")
int32 = partial(torch.empty, dtype=torch.int32, device="meta")
int64 = partial(torch.empty, dtype=torch.int64, device="meta")


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    window: int | None = None
    sinks: bool = False
    tree: bool = False
    gated: bool = False  # Qwen3.5's, which also rotates only a quarter of each head


class Dense(NamedTuple):
    heads: Heads
    hidden: int
    mlp: int
    vocabulary: int
    qk_norm: bool = False  # A model has either this or a bias on Q, K and V.
    gemma: bool = False  # It has GeGLU, and norms after its blocks.


QWEN2_1_5B = Dense(Heads(12, 2, 128), 1536, 8960, 151936)
QWEN3_32B = Dense(Heads(64, 8, 128), 5120, 25600, 151936, qk_norm=True)
QWEN2_0_5B = Dense(Heads(14, 2, 64), 896, 4864, 151936)
QWEN3_5_2B = Dense(Heads(8, 2, 256, gated=True), 2048, 6144, 248320, qk_norm=True)
GEMMA3_4B = Dense(Heads(8, 4, 256, window=1024), 2560, 10240, 262208, qk_norm=True, gemma=True)
GPT_OSS = Dense(Heads(64, 8, 64, window=128, sinks=True), 2880, 2880, 201088)
ATTENTION = {
    "Qwen2.5-1.5B": QWEN2_1_5B.heads,
    "SmolLM2-1.7B": Heads(32, 32, 64),
    "gpt-oss, a layer with a window": Heads(64, 8, 64, window=128, sinks=True),
    "gpt-oss, a layer without": Heads(64, 8, 64, sinks=True),
    "DeepSeek-V3, whose values of 128 are padded": Heads(128, 128, 192),
    "Gemma 3": Heads(8, 4, 256, window=1024),
    "Qwen3-8B, in a tree": Heads(32, 8, 128, tree=True),
    "Gemma 3, in a tree": Heads(8, 4, 256, window=1024, tree=True),
    "Qwen3.5-2B": Heads(8, 2, 256),
    "no family yet: sinks and heads of 128": Heads(16, 2, 128, sinks=True),
    "no family yet: sinks and heads of 256": Heads(8, 2, 256, sinks=True),
}


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])


def train_attention(heads):
    tiling = Tiling.of(heads.window, heads.sinks, heads.size)
    ends = [0, TOKENS]
    of_queries, of_keys, long_sequences, _ = tiles(ends, [np.arange(TOKENS)], tiling)
    shared = int32(4, 3) if heads.tree else None
    tables = attention.Tiles(int32(of_queries.shape), int32(of_keys.shape), long_sequences, shared)
    row = attention.Attention(
        ends, ends, int32(2), int32(2), TOKENS, TOKENS, None, {tiling: tables}
    )
    q = bf16(TOKENS, heads.queries, heads.size, requires_grad=True)
    k = bf16(TOKENS, heads.keys, heads.size, requires_grad=True)
    sinks = bf16(heads.queries, requires_grad=True) if heads.sinks else None
    backward(attention.attend(q, k, k, row, 0.1, heads.window, sinks))


def train_around_attention(model):
    heads = model.heads
    x = bf16(TOKENS, 1, model.hidden, requires_grad=True)
    backward(*rms_norm.rms_norm(x, bf16(model.hidden), 1e-6, False))
    backward(rms_norm.rms_norm(x, bf16(model.hidden), 1e-6, False)[0])
    angles = fp32(TOKENS, heads.size // 2)
    if model.qk_norm:
        q = bf16(TOKENS, heads.queries, heads.size, requires_grad=True)
        q, _ = rms_norm.rms_norm(q, bf16(heads.size), 1e-6, False)
        backward(rope.Rope.apply(q, angles, angles))
    else:
        group = heads.queries // heads.keys
        qkv = bf16(TOKENS, heads.keys, group + 2, heads.size, requires_grad=True)
        for bias in None, bf16(qkv[0].numel()):
            backward(*rope.SplitWithRope.apply(qkv, angles, angles, bias))
    backward(swiglu.SwiGlu.apply(bf16(TOKENS, 2 * model.mlp, requires_grad=True)))
    logits = bf16(TOKENS, model.vocabulary)
    log_probs.softmax_sums(logits, 1.0)
    log_probs.logit_gradient(logits, int64(TOKENS), fp32(4, TOKENS), 1.0)


def train_mlp(model):
    x = bf16(4096, model.hidden)
    weight = bf16(2 * model.mlp, model.hidden)
    gated_mlp.gate_and_up(x, weight, keep=False)
    gated_mlp.gate_and_up(x, weight, keep=True)
    adapter = gated_mlp.Factors(bf16(len(x), 64), bf16(len(weight), 64))
    gated_mlp.gate_and_up(x, weight, keep=True, adapter=adapter)


def train_convolution():
    x = bf16(TOKENS, 64, 128, requires_grad=True)[:, :16]
    windows = convolution.Windows(int32(TOKENS, 4), int32(4 * TOKENS), int32(TOKENS + 1))
    for normalise in True, False:
        backward(convolution.convolve(x, bf16(16 * 128, 1, 4), windows, normalise))


def update_weights():
    step = adamw.AdamStep.of(1, 1e-6, (0.9, 0.999), 1e-8, 0.01)
    adamw.adamw(fp32(4096), fp32(4096), bf16(4096), bf16(4096), step)


def decode(model, count, rows_each=1, in_fp8=False, rank=0):
    """Run one layer of a decode step of `count` rows."""
    heads = model.heads
    residual = bf16(count, model.hidden)

    def project(x, width, bias=None):
        if not linear.uses_decode_kernels(x, adapter(width, x)):
            return bf16(1, count, width)
        return linear.split_linear(x, bf16(width, x.shape[1]), bias, adapter(width, x))

    def adapter(width, x):
        return LowRank(bf16(rank, x.shape[1]), bf16(width, rank), 0.5) if rank else None

    def normed(sums):
        post_weight = bf16(model.hidden) if model.gemma else None
        return norm.add_and_norm(sums, residual, bf16(model.hidden), 1e-6, model.gemma, post_weight)

    gates = heads.queries if heads.gated else 0
    width = (heads.queries + gates + 2 * heads.keys) * heads.size
    bias = bf16(width)
    qk_norm = kv_cache.QKNorm()
    if model.qk_norm:
        bias = None
        qk_norm = kv_cache.QKNorm(bf16(heads.size), bf16(heads.size), 1e-6, heads.gated)
    rope_shifts = int32(count) if in_fp8 else None
    rows = kv_cache.Rows(int32(count), int32(count), int32(count, 64), rope_shifts)
    work = decode_attention.Work(int32(1), int32(count, chunks.FIELDS), int32(count + 1))
    cache = bf16(1000, heads.keys, BLOCK_SIZE, 2 * heads.size)
    fp8 = value_scale = None
    if in_fp8:
        cache = cache.to(FP8)
        value_scale = fp32(())
        mean, hadamard = fp32(heads.keys, heads.size), bf16(heads.size, heads.size)
        fp8 = Fp8Format(mean, mean, hadamard, fp32(()), value_scale)

    qkv = project(normed(residual[None]), width, bias)
    cos_sin = fp32(1024, heads.size // 4 if heads.gated else heads.size)
    queries = kv_cache.rotate_and_store(qkv, cos_sin, qk_norm, rows, cache, fp8, gates)
    scoring = decode_attention.Scoring(0.1, heads.window, bf16(64) if heads.sinks else None)
    gate_sums = qkv.unflatten(2, (-1, heads.size))[:, :, 1 : 2 * gates : 2] if gates else None
    options = scoring, rows_each, value_scale, gate_sums
    attended = decode_attention.attend(queries, cache, rows, work, *options)
    x = normed(project(attended, model.hidden))
    if not linear.uses_decode_kernels(x, adapter(2 * model.mlp, x)):
        x = swiglu.swiglu_fwd(bf16(count, 2 * model.mlp))
    else:
        weight = bf16(2 * model.mlp, model.hidden)
        x = linear.gated_linear(x, weight, adapter(2 * model.mlp, x), model.gemma)
    normed(project(x, model.hidden))


def sample(count):
    logits = bf16(count, QWEN2_1_5B.vocabulary)
    positions = int64(2, count)[1]  # as in a burst's second step
    sampling.draw(logits, positions, int32(count), fp32(count), int64(count))


def decode_experts(count, top_k, hidden, width, biased):
    biases = (bf16(count, 2 * width), bf16(count, hidden)) if biased else ()
    stacked = bf16(count, 2 * width, hidden), bf16(count, hidden, width)
    x = bf16(2, hidden)
    routes = experts.route_triton(linear.split_linear(x, bf16(count, hidden), None), top_k, True)
    experts.apply_experts_triton(
        x, experts.ExpertWeights(*stacked, *biases, clamped=biased), routes
    )


def decode_delta_net(key_heads, value_heads, groups):
    channels = (2 * key_heads + value_heads) * 128
    tensors = bf16(channels, 1, 4), fp32(value_heads), bf16(value_heads), bf16(128)
    weights = delta_net.DeltaNetWeights(*tensors, 1e-6, groups)
    states = delta_net.States(bf16(100, 3, channels), fp32(100, value_heads, 128, 128))
    rows = kv_cache.Rows(int32(8), int32(8), int32(8, 1))
    sums = fp32(1, 8, channels + value_heads * 128), fp32(32, 8, 2 * value_heads)
    delta_net.delta_net_triton(*sums, weights, rows, states)


def look_up_drafts():
    table, texts = int64(2**ngrams.SLOT_BITS), int32(8, 70)
    ngrams.learn(table, texts, ngrams.Spans(*int64(4, 8)), 4, 1)
    ngrams.draft(table, texts, int64(8), int64(8), 3)


def run_all(gpu):
    for heads in ATTENTION.values():
        train_attention(heads)
    train_around_attention(QWEN3_32B)
    train_around_attention(QWEN2_1_5B)
    train_mlp(QWEN2_1_5B)
    train_convolution()
    update_weights()
    for count in 1, 32, MAX_SPLIT_ROWS, 640:
        decode(QWEN2_1_5B, count)
        sample(count)
    decode(QWEN3_32B, 64)
    for count in 8, 640:
        decode(QWEN2_0_5B, count)
    decode(QWEN2_1_5B, 32, rows_each=4)
    decode(QWEN3_32B, 64, rows_each=8)
    decode(QWEN2_1_5B, 1, rank=1)
    decode(QWEN2_1_5B, MAX_SPLIT_ROWS, rank=96)
    decode(QWEN2_1_5B, MAX_SPLIT_ROWS, rank=768)
    decode(QWEN2_1_5B, 200, rank=64)
    decode(QWEN3_5_2B, 1)
    decode(GEMMA3_4B, 64, rows_each=2)
    decode(GPT_OSS, 640)
    decode_experts(128, 8, 2048, 768, biased=False)
    decode_experts(32, 4, 2880, 2880, biased=True)
    decode_delta_net(16, 32, groups=16)
    look_up_drafts()
    if gpu.architecture >= 89:
        decode(QWEN2_1_5B, 32, in_fp8=True)
        decode(QWEN2_0_5B, 640, rows_each=2, in_fp8=True)
        decode(QWEN3_5_2B, 640, in_fp8=True)


def describe(src, metadata, metadata_group, **_):
    """Return what a compiled variant needs, and the full names of the functions in it."""
    source = Path(metadata_group[f"{src.name}.source"]).read_text()
    called = re.findall(r'tt\.call @"?(hybrid3d[\w.]+?)__', source)
    needs = "name", "shared", "tmem_size", "global_scratch_size", "num_stages", "launch_pdl"
    functions = [f"{src.fn.__module__}.{src.name}", *called]
    return {need: metadata[need] for need in needs} | {"functions": functions}


def main():
    gpu = absent_gpu.GPUS[sys.argv[1]]
    absent_gpu.pretend(gpu)
    variants = []
    triton.knobs.compilation.listener = lambda **compiled: variants.append(describe(**compiled))
    # Unlike `compiling_in_parallel`, this raises the compiler's errors.
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(kernel.warmup, grid=grid)
    run_all(gpu)
    print(json.dumps(variants))


if __name__ == "__main__":
    main()
