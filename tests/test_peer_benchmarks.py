"""The parts of benchmarks/peers that need neither verl, TRL nor a GPU are correct."""

import json
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from transformers import AttentionInterface, Qwen2Config, Qwen2ForCausalLM

from benchmarks.peers import common, kernels, reasoning, verl, verl_reasoning


def cpu_varlen_attn(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size):
    assert cu_seq_q.dtype == torch.int32 and cu_seq_q.equal(cu_seq_k)
    assert max_q == max_k == cu_seq_q.diff().max()
    options = {"is_causal": window_size == (-1, 0), "scale": scale, "enable_gqa": True}
    outputs = [
        F.scaled_dot_product_attention(*(x[a:b].transpose(0, 1) for x in (q, k, v)), **options)
        for a, b in pairwise(cu_seq_q.tolist())
    ]
    return torch.cat(outputs, 1).transpose(0, 1)


def cpu_flash_attn(*inputs, softmax_scale, causal):
    return cpu_varlen_attn(*inputs, scale=softmax_scale, window_size=(-1, 0 if causal else -1))


@pytest.mark.parametrize("flash_attn", [None, cpu_flash_attn])
def test_a_packed_row_equals_its_sequences_alone(monkeypatch, flash_attn):
    monkeypatch.setattr(kernels, "varlen_attn", None if flash_attn else cpu_varlen_attn)
    monkeypatch.setattr(kernels, "flash_attn_varlen_func", flash_attn)
    monkeypatch.setattr(kernels, "sequence_bounds", bounds := Mock(wraps=kernels.sequence_bounds))
    registry = AttentionInterface._global_mapping
    monkeypatch.setitem(registry, kernels.ATTENTION, kernels.PackedAttention())
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
    model = Qwen2ForCausalLM(Qwen2Config(**sizes, num_attention_heads=4, num_key_value_heads=2))
    tokens = torch.randint(50, [1, 13])

    def with_gradients(logits):
        return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    for lengths in [5, 1, 7], [2, 11]:  # The second row has the same shape, and other bounds.
        model.set_attn_implementation("sdpa")
        alone = torch.cat([model(part).logits for part in tokens.split(lengths, 1)], 1)
        model.set_attn_implementation(kernels.ATTENTION)
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        packed = model(tokens, position_ids=positions, use_cache=False).logits
        torch.testing.assert_close(with_gradients(packed), with_gradients(alone), atol=1e-4, rtol=0)
    assert bounds.call_count == 2  # The device is waited for once a pass, not once a layer.


def test_a_padded_batch_is_refused():
    with pytest.raises(ValueError, match="use_remove_padding"):
        kernels.sequence_bounds(torch.arange(4).expand(2, 4))


@pytest.mark.parametrize("inplace", [True, False])
def test_log_probs_equal_cross_entropy(inplace):
    torch.manual_seed(0)
    leaf = torch.randn(6, 11, requires_grad=True)
    logits, labels, dout = leaf.clone(), torch.randint(11, [6]), torch.randn(6)
    expected = -F.cross_entropy(leaf, labels, reduction="none")
    with torch.compiler.set_stance("force_eager"):
        actual = kernels.log_probs(logits, labels, inplace_backward=inplace)
        (gradient,) = torch.autograd.grad(actual, leaf, dout)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, leaf, dout)[0])
    assert logits.equal(gradient if inplace else leaf)


def summarize_verl_log(folder, step_seconds, changes):
    counts = {"response_length/min": 256.0, "response_length/max": 256.0}
    counts |= {"perf/total_num_tokens": 245_760, "actor/grad_norm": 0.5} | changes
    rows = [counts | {"timing_s/step": each, "timing_s/gen": each / 4} for each in step_seconds]
    lines = (json.dumps({"data": row}) for row in [{"val-core/reward": 0.5}, *rows])
    (log := folder / "metrics.jsonl").write_text("\n".join(lines))
    return common.summarize(verl.read_steps(log))


def test_throughput_leaves_out_the_warm_up(tmp_path):
    result = summarize_verl_log(tmp_path, [100, 9, 11], {})
    assert result["tokens_per_s"] == 24_576
    assert result["seconds"] == {"step": 10, "gen": 2.5}
    assert result["every_step_s"] == [100, 9, 11]


@pytest.mark.parametrize(
    ("step_seconds", "changes", "message"),
    [
        ([1, 1], {}, "the peer made 2"),
        ([1, 1, 1], {"response_length/min": 255}, "responses of exactly 256"),
        ([1, 1, 1], {"perf/total_num_tokens": 245_120}, "had 245120 tokens"),
    ],
)
def test_a_run_that_did_other_work_is_refused(tmp_path, step_seconds, changes, message):
    with pytest.raises(ValueError, match=message):
        summarize_verl_log(tmp_path, step_seconds, changes)


def test_the_last_step_on_reasoning_lengths_must_have_the_timed_responses():
    lengths = list(range(1000, 1256))
    rows = verl_reasoning.with_limits([{}] * 96, verl_reasoning.WARM_UP_LENGTHS + lengths)
    assert [length for row in rows[-32:] for length in row["max_response_length"]] == lengths
    step = common.Step(10.0, {}, 256 * 128 + sum(lengths), (1000, 1255), 1.0)
    assert reasoning.summarize(step, lengths)["tokens_per_s"] == 32_141
    with pytest.raises(ValueError, match="the step had 321407 tokens"):
        reasoning.summarize(step._replace(tokens=step.tokens - 1), lengths)
