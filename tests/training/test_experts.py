"""What mixtures of experts add to the runs of test_layouts: their order, routing and FP8 files."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hybrid3d.checkpoint.export import export
from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.models.families import describe, read_model_spec
from hybrid3d.models.files import model_files
from hybrid3d.models.pieces import Region
from tests import oracle, ranks, tiny


def rewritten(source, folder, change, **config):
    shutil.copytree(source, folder)
    tensors = change(load_file(source / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def mark(name):
    """A constant for each layer, expert and matrix."""
    _, _, layer, _, _, expert, matrix, _ = name.split(".")
    return (int(layer) * 100 + int(expert) * 10 + "gud".index(matrix[0]) + 1) / 4096


def experts_in_vllm(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        ranks.loop(trainer).fit()
        with ranks.manager(trainer.session):
            found = ranks.generation_engine(trainer.session).internals.model.named_parameters()
            return {name: p.data.clone() for name, p in found if "routed_experts" in name}


@pytest.mark.ranks
@pytest.mark.parametrize("gen_ep", [1, 2])
def test_every_expert_is_in_its_own_slot(gen_ep, models, job, tmp_path):
    def marked(tensors):
        return {k: v.fill_(mark(k)) if ".experts." in k else v for k, v in tensors.items()}

    model = rewritten(models("qwen3_moe"), tmp_path / "model", marked)
    settings = {"ep": 2, "pp": 2, "gen_tp": 2, "gen_ep": gen_ep, "trainer__save_freq": 1}
    found = ranks.run(4, experts_in_vllm, job(model, steps=1, actor__optim__lr=0, **settings))
    for rank, tensors in enumerate(found):
        for layer in range(3):
            prefix = f"model.layers.{layer}.mlp.experts"
            first, down = (tensors[f"{prefix}.routed_experts.{w}_weight"] for w in ("w13", "w2"))
            assert len(down) == 8 // gen_ep
            for place, expert in enumerate(range(rank % gen_ep * 4, 8)[: len(down)]):
                matrices = zip("gud", [*first[place].chunk(2), down[place]], strict=True)
                assert all((m == mark(f"{prefix}.{expert}.{x}.weight")).all() for x, m in matrices)
    export(tmp_path / "run/global_step_1", tmp_path / "export")
    exported, original = (load_file(f / "model.safetensors") for f in (tmp_path / "export", model))
    torch.testing.assert_close(exported, original, rtol=0, atol=0)


def generate_twice(world, overrides):
    with ranks.trainer_for(world, overrides) as trainer:
        prompts = trainer.session.next_rows()
        trainer.session.generate(prompts[::-1])  # leaves stale slots
        return trainer.session.generate(prompts).trajectories


@pytest.mark.ranks
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_next"])
def test_the_recorded_routing_is_that_of_transformers(family, models, job):
    """With shared prefixes, chunked prefill, bursts, and requests that end while preempted.

    gpt-oss has so many experts that our kernels serve up to four rows.
    """
    folder = models(family, **{"num_local_experts": 48} if family == "gpt_oss" else {})
    settings = {"rollout__max_num_batched_tokens": 24, "rollout__max_num_seqs": 6}
    if family == "qwen3_moe":
        block = 16 * 4 * read_model_spec(folder).cached_per_token(1)
        settings |= {"rollout__n": 12, "data__max_response_length": 40}
        settings["rollout__engine_kwargs__vllm__kv_cache_memory_bytes"] = 9 * block
    overrides = job(folder, actor__router_replay__mode="R3", **settings)
    (samples,), model = ranks.run(1, generate_twice, overrides), oracle.load(folder)
    for sample in samples:
        with oracle.routing(model, chosen := {}):
            model(torch.tensor([[*sample.prompt.ids, *sample.tokens.ids[:-1]]]))
        expected = torch.stack([*chosen.values()], dim=1)
        assert (
            torch.tensor(sample.routing).sort().values.tolist() == expected.sort().values.tolist()
        )


BLOCK = 5, 6  # divides none of the shapes, and no rank's part starts at its edge


def quantised(tensors):
    for name in [name for name in tensors if "_proj" in name]:
        blocks = [-(-n // b) for n, b in zip(tensors[name].shape, BLOCK, strict=True)]
        tensors[f"{name}_scale_inv"] = torch.rand(blocks) + 0.5
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    return tensors | {"model.layers.3.eh_proj.weight": torch.ones(2, 2)}  # of the prediction layer


@pytest.mark.ranks
def test_block_fp8_files_are_dequantised_and_exported_plain(models, job, tmp_path):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}
    extra = {"quantization_config": settings, "num_nextn_predict_layers": 1}
    model = rewritten(models("deepseek_v3"), tmp_path / "model", quantised, **extra)
    overrides = job(model, tp=2, steps=1, actor__optim__lr=0, trainer__save_freq=1)
    assert "pass through to exports" in ranks.run(2, ranks.just_fit, overrides)[0]
    export(tmp_path / "run/global_step_1", tmp_path / "export")

    stored = load_file(model / "model.safetensors")
    for name, tensor in load_file(tmp_path / "export/model-00001-of-00002.safetensors").items():
        expected = stored[name].float()
        for row, scales in enumerate(stored.get(f"{name}_scale_inv", [])):
            for column, scale in enumerate(scales):
                expected[row * 5 : row * 5 + 5, column * 6 : column * 6 + 6] *= scale
        assert torch.equal(tensor, expected), name
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert not report["missing_keys"] and not hasattr(loaded.config, "quantization_config")
    assert set(report["unexpected_keys"]) <= {"model.layers.3.eh_proj.weight"}


def test_fp8_without_its_scales_is_refused(models, tmp_path):
    folder = rewritten(models("deepseek_v3"), tmp_path / "model", quantised)
    with pytest.raises(InputError, match="is FP8, with no quantization_config"):
        model_files(folder, read_model_spec(folder))
    config = json.loads((folder / "config.json").read_text())
    other = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}
    with pytest.raises(InputError, match="_scale_inv has shape"):
        model_files(folder, describe(config | other))
    with pytest.raises(InputError, match="quantization_config"):
        describe(config | {"quantization_config": {"quant_method": "awq"}})


@pytest.mark.ranks
def test_the_routing_bias_stays_fp32_in_a_bf16_run(models, job, tmp_path):
    source, name = models("deepseek_v3"), "model.layers.2.mlp.gate.e_score_correction_bias"
    settings = {"model__dtype": "bfloat16", "trainer__save_freq": 1, "steps": 1}
    ranks.run(1, ranks.just_fit, job(source, **settings))
    export(tmp_path / "run/global_step_1", tmp_path / "export")
    bias = torch.empty(16)
    model_files(tmp_path / "export", read_model_spec(source)).read_into(
        Region.whole(name, [16]), bias
    )
    assert torch.equal(bias, load_file(source / "model.safetensors")[name])
    (row,) = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert row["actor/expert_load_max"] >= row["actor/expert_load_mean"] > 1


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"ep": 2}, "has no experts"),
        ("llama", {"actor__router_replay__mode": "R3"}, "has no experts"),
        ("qwen3_moe", {"ep": 3}, "does not divide the model's experts"),
        ("qwen3_moe", {"gen_tp": 2, "gen_ep": 3}, "a multiple of the generation TP"),
        ("qwen3_moe", {"ep": 2, "actor__strategy": "fsdp2"}, "model_parallel_size must be 1"),
        ("qwen3_moe", {"actor__strategy": "fsdp2", "tp": 2, "expert_tp": 1}, "size must be 2"),
        ("deepseek_v3", {"tp": 2, "actor__megatron__sequence_parallel": False}, "must be on"),
    ],
)
def test_an_impossible_layout_is_refused(family, settings, message, models, job):
    with pytest.raises(InputError, match=message):
        resolve(load_config(job(models(family), **settings)), 12)
