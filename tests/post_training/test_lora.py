"""LoRA, against PEFT on transformers."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from hybrid3d.checkpoint.export import export
from hybrid3d.commands import evaluate
from hybrid3d.config import load_config
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.models.families import read_model_spec
from hybrid3d.models.files import model_files
from hybrid3d.models.pieces import Region
from tests import ROOT, adapters, oracle, ranks, tiny
from tests.checkpoints import learning, stored

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
RECOMPUTE = {"model__enable_gradient_checkpointing": True}
LAYOUTS = {  # ranks, the family, its shape, the targets, and the layout
    "1 rank": (1, "qwen2", {}, "all-linear", {}),
    "TP2.PP2-2": (
        4,
        "qwen3",
        {"tie_word_embeddings": True},
        "all-linear",
        {"tp": 2, "pp": 2, "gen_tp": 2} | RECOMPUTE,
    ),
    "TP2-1 without SP": (
        2,
        "llama",
        {},
        ["q_proj", "v_proj", "up_proj", "down_proj"],
        {"tp": 2, "actor__megatron__sequence_parallel": False},
    ),
    "EP2": (
        2,
        "qwen3_5_moe",
        {},
        r".*language_model.*(self_attn|linear_attn|shared_expert)\..*proj.*",
        {"ep": 2, "gen_tp": 2, "gen_ep": 2, "actor__router_replay__mode": "R3"},
    ),
    "FSDP, DP2.TP2-1": (4, "llama", {}, "all-linear", {"actor__strategy": "fsdp2", "tp": 2}),
}


def peft_model(model, folder, targets):
    """With a B that is not zero, so that A has a gradient and vLLM's adapters matter at once."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    (adapted := peft.get_peft_model(oracle.load(model), config)).save_pretrained(folder)
    return adapted


def only(recorded, like):
    """The pieces of the tensors that PEFT has. The others are rows of a B without an adapter."""
    assert not any(values.any() for region, values in recorded if region.name not in like)
    return [(region, values) for region, values in recorded if region.name in like]


@pytest.mark.ranks
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_from_a_peft_folder_equals_pefts(layout, models, job, tmp_path):
    size, family, shape, targets, settings = LAYOUTS[layout]
    base = models(family, **shape)
    adapted = peft_model(base, tmp_path / "adapters", targets)
    overrides = job(
        base,
        model__lora_adapter_path=tmp_path / "adapters",
        actor__ppo_mini_batch_size=2,
        actor__ppo_max_token_len_per_gpu=70,
        **adapters.TWO_STEPS | settings,
    )
    results = ranks.run(size, ranks.fit, overrides)
    plain = oracle.Run(load_config(overrides), adapted)
    metrics = adapters.follow(plain, adapted, tmp_path)
    expected = plain.gradients["actor"]
    recorded = [[only(each, expected[0]) for each in r["gradients"]["actor"]] for r in results]
    oracle.assert_same_gradients(recorded, expected)
    assert all(row["rollout/fused_decode_share"] for row in metrics)
    norms = torch.tensor(plain.norms["actor"]).view(2, 2).mean(1).tolist()
    assert [row["actor/grad_norm"] for row in metrics] == pytest.approx(norms, rel=1e-4)
    adapters.assert_both_exports_equal(adapted, base, tmp_path)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "settings",
    [
        {"actor__megatron__overlap_param_gather": True},
        {"actor__strategy": "fsdp2", "actor__fsdp_config__offload_policy": True},
    ],
    ids=["overlapped gather", "FSDP offload"],
)
def test_the_reference_is_the_starting_policy_also_after_a_resume(settings, models, job, tmp_path):
    peft_model(base := models("llama"), tmp_path / "adapters", "all-linear")
    overrides = job(
        base,
        model__lora_adapter_path=tmp_path / "adapters",
        algorithm__use_kl_in_reward=True,
        algorithm__kl_penalty="abs",
        trainer__save_freq=1,
        **settings,
    )
    ranks.run(2, ranks.just_fit, overrides)
    first, second = learning(tmp_path / "run")
    assert first["actor/reward_kl_penalty"] < 1e-5 and second["actor/reward_kl_penalty"] > 1e-2
    want = stored(end := tmp_path / "run/global_step_2")
    shutil.rmtree(end)
    ranks.run(2, ranks.just_fit, overrides)
    torch.testing.assert_close(stored(end), want, rtol=0, atol=0)
    assert learning(tmp_path / "run") == [first, second]

    path = tmp_path / "adapters/adapter_model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, tmp_path / "other")
    (tmp_path / "other").replace(path)
    with pytest.raises(AssertionError, match="was trained from other weights"):
        ranks.run(1, ranks.just_fit, overrides)


@pytest.mark.ranks
def test_a_fused_matrixs_adapter_equals_pefts_with_a_shared_a(models, job, tmp_path):
    from hybrid3d.training.new_adapters import NewAdapters

    settings = {"model__lora__rank": 3, "model__lora__alpha": 5, "actor__optim__eps": 1e-2}
    overrides = job(base := models("llama"), actor__ppo_mini_batch_size=2, tp=2, **settings)
    results, config = ranks.run(2, ranks.fit, overrides), load_config(overrides)

    options = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear")
    adapted, drawn = (
        peft.get_peft_model(oracle.load(base), options),
        NewAdapters(resolve(config, 2).actor),
    )
    for layer in adapted.base_model.model.model.layers:
        layer.self_attn.k_proj.lora_A = layer.self_attn.v_proj.lora_A = (
            layer.self_attn.q_proj.lora_A
        )
        layer.mlp.up_proj.lora_A = layer.mlp.gate_proj.lora_A
    for name, tensor in oracle.as_stored(adapted).items():
        if ".lora_A." in name:
            drawn.read_into(Region.whole(name, tensor.shape), tensor)
    plain = oracle.Run(config, adapted)
    for step in 1, 2:
        plain.step(tiny.read_lines(tmp_path / f"samples/{step}.jsonl"))
    oracle.assert_same_gradients(
        [r["gradients"]["actor"] for r in results], plain.gradients["actor"]
    )


def fit_and_compare(world, overrides, folder):
    """Returns how many of the base's slices differ from the files, and the bytes with gradients."""
    with ranks.trainer_for(world, overrides) as trainer:
        ranks.loop(trainer).fit()
        engine, files = ranks.model(trainer.session), model_files(folder, read_model_spec(folder))
        changed = 0
        for region, values in ranks.weight_pieces(engine):
            if ".lora_" not in region.name:
                files.read_into(region, loaded := torch.empty_like(values))
                changed += not values.view(torch.int16).equal(loaded.view(torch.int16))
        batch = trainer.session.generate()
        log_probs = ranks.whole(batch, trainer.session.log_probs(batch))
        first = batch.trajectories[0]
        ids = max(world.gather(first.tokens.ids.tolist()))
        sample = first.prompt.ids.tolist(), ids, log_probs[: len(ids)]
        return changed, engine.contiguous_bytes(), sample


@pytest.mark.ranks
def test_twenty_steps_in_bf16_leave_the_base_as_it_was_loaded(models, job, tmp_path):
    base = models("qwen2")
    settings = {"model__dtype": "bfloat16", "tp": 2, "trainer__save_freq": 20, "steps": 20}
    overrides = job(
        base,
        model__lora__rank=2,
        model__lora__alpha=4,
        rollout__n=2,
        data__max_response_length=4,
        **settings,
    )
    results = ranks.run(2, fit_and_compare, overrides, base)
    assert [changed for changed, _, _ in results] == [0, 0]
    assert results[0][1] < (base / "model.safetensors").stat().st_size / 10

    export(tmp_path / "run/global_step_20", tmp_path / "peft")
    tensors, layer = (
        load_file(tmp_path / "peft/adapter_model.safetensors"),
        "base_model.model.model.layers.0.self_attn",
    )
    assert tensors[f"{layer}.q_proj.lora_A.weight"].equal(tensors[f"{layer}.v_proj.lora_A.weight"])
    prompt, response, ours = results[0][2]
    loaded = peft.PeftModel.from_pretrained(oracle.load(base), tmp_path / "peft")
    theirs, before = (
        oracle.log_probs_and_entropy(m, prompt, response)[0] for m in (loaded, oracle.load(base))
    )
    assert (ours - theirs).abs().max() < 0.1 < (before - theirs).abs().max() / 3


@pytest.mark.ranks
def test_new_adapters_resume_exactly_and_only_on_their_own_base(models, job, tmp_path):
    base = shutil.copytree(models("llama"), tmp_path / "base")
    settings = {"model__lora_rank": 2, "trainer__save_freq": 1}
    ranks.run(1, ranks.just_fit, job(base, **settings))
    want = stored(end := tmp_path / "run/global_step_2")
    assert all(".lora_" in str(key) for key in want)
    shutil.rmtree(end)
    ranks.run(1, ranks.just_fit, job(base, **settings))
    torch.testing.assert_close(stored(end), want, rtol=0, atol=0)

    shutil.copy(models("llama", seed=1) / "model.safetensors", base)
    with pytest.raises(AssertionError, match="has adapters for other weights"):
        ranks.run(1, ranks.just_fit, job(base, **settings))
    with pytest.raises(InputError, match="does not have the weights"):
        export(end, tmp_path / "merged", merge=True)
    export(end, tmp_path / "merged", merge=True, base=str(models("llama")))


def test_a_stored_checkpoint_of_format_3_exports_as_peft_would_merge_it(tmp_path):
    base, source = ROOT / "tests/format-1", ROOT / "tests/format-3"
    export(base, tmp_path / "base")
    export(source, tmp_path / "peft")
    export(source, tmp_path / "merged", merge=True, base=str(base))
    adapted = peft.PeftModel.from_pretrained(oracle.load(tmp_path / "base"), tmp_path / "peft")
    torch.testing.assert_close(
        oracle.logits(oracle.load(tmp_path / "merged")), oracle.logits(adapted)
    )
    assert not torch.allclose(
        oracle.logits(oracle.load(tmp_path / "base")), oracle.logits(adapted), atol=1e-3
    )


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_takes_only_the_adapters_own_base(merge, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = ROOT / "tests/format-3"
    export(ROOT / "tests/format-1", tmp_path / "base")
    wrong = shutil.copytree(tmp_path / "base", tmp_path / "wrong")
    tensors = load_file(tmp_path / "base/model.safetensors")
    save_file({name: tensor + 1 for name, tensor in tensors.items()}, wrong / "model.safetensors")
    for base, problem in ("wrong", "does not have the weights"), ("./gone", "there is no folder"):
        with pytest.raises(InputError, match=f"{problem}.*--base"):
            export(source, tmp_path / "out", merge, base)
        assert not (tmp_path / "out").exists()
    export(source, tmp_path / "out", merge, "base")
    if not merge:
        config = json.loads((tmp_path / "out/adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == str(tmp_path / "base")


@pytest.mark.ranks
def test_a_stored_checkpoint_of_format_3_resumes(job, tmp_path):
    source = ROOT / "tests/format-3"
    place = {"trainer__resume_mode": "resume_path", "trainer__resume_from_path": source}
    settings = {"model__lora__rank": 2, "actor__optim__lr": 0, "trainer__save_freq": 1} | place
    ranks.run(1, ranks.just_fit, job(ROOT / "tests/format-1", **settings))
    before, after = stored(source), stored(tmp_path / "run/global_step_2")
    assert all(before[key].equal(after[key]) for key in before if key[1] == "weight")


def greedy_responses(world, overrides, checkpoint):
    from hybrid3d.session import Session

    job = evaluate.plan(evaluate.load(overrides, checkpoint, []), world.place, [])
    with Session.for_generation(job, world, checkpoint) as session:
        assert ranks.generation_engine(session).settings.actor.model.lora
        return [
            (t.prompt.ids.tolist(), t.tokens.ids.tolist()) for t in session.held_out_responses()
        ]


@pytest.mark.ranks
@pytest.mark.parametrize("given", ["checkpoint", "PEFT folder"])
def test_eval_generates_with_the_adapters(given, job, tmp_path):
    source = shutil.copytree(ROOT / "tests/format-3", tmp_path / "global_step_1")
    summary = json.loads((source / "checkpoint.json").read_text())
    summary["lora"] |= {"base": str(base := ROOT / "tests/format-1"), "alpha": 400}
    (source / "checkpoint.json").write_text(json.dumps(summary))
    export(base, tmp_path / "base")
    export(source, tmp_path / "peft")
    prompts = tiny.write_prompts(tmp_path / "val.jsonl", 4)
    overrides = job(base, data__val_files=prompts, model__lora_adapter_path=tmp_path / "peft")
    (found,) = ranks.run(1, greedy_responses, overrides, source if given == "checkpoint" else None)

    def agrees(model):
        best = (
            (model(torch.tensor([p + r])).logits[0, len(p) - 1 : -1].argmax(-1), r)
            for p, r in found
        )
        return all(ids.tolist() == response for ids, response in best)

    assert not agrees(plain := oracle.load(tmp_path / "base"))
    assert agrees(peft.PeftModel.from_pretrained(plain, tmp_path / "peft"))


def targets(job, model, **changes):
    resolved = resolve(load_config(job(model, actor__use_kl_loss=True, **changes)), 1)
    assert list(resolved.roles) == ["actor"]
    names = {name.split(".", 3)[3] for name in resolved.actor.model.lora.targets}
    return {name.rpartition(".")[2] for name in names}, resolved


def test_both_of_verls_spellings_choose_the_same_matrices(models, job):
    model, every = models("llama"), {*ATTENTION, "gate_proj", "up_proj", "down_proj"}
    fsdp, megatron = {"model__lora_rank": 4}, {"model__lora__rank": 4}
    assert targets(job, model, **fsdp)[0] == targets(job, model, **megatron)[0] == every
    assert targets(job, model, **fsdp, model__exclude_modules=".*mlp.*")[0] == {*ATTENTION}
    named = {"model__lora__target_modules": "[linear_q,*.linear_fc1]"}
    assert targets(job, model, **megatron, **named)[0] == {"q_proj", "gate_proj", "up_proj"}
    with pytest.raises(InputError, match=r"model\.target_modules: .* named 'qproj'"):
        targets(job, model, **fsdp, model__target_modules="[qproj,v_proj]")
    (notice,) = targets(job, model, **fsdp, model__exclude_modules="[dwon_proj]")[1].notices()
    assert "'dwon_proj' in exclude_modules" in notice
    with pytest.raises(InputError, match=r"so name x in .*lora\.adapter_path"):
        targets(job, model, **megatron, model__lora_adapter_path="x")
    (notice,) = targets(job, models("qwen3_moe"), **fsdp)[1].notices()
    assert notice.endswith("stay frozen: mlp.gate")


def test_a_peft_folder_with_more_than_plain_adapters_is_refused(models, job, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True)
    peft.get_peft_model(oracle.load(models("llama")), config).save_pretrained(tmp_path / "dora")
    with pytest.raises(InputError, match="use_dora"):
        targets(job, models("llama"), model__lora_adapter_path=tmp_path / "dora")
    peft_model(models("llama"), tmp_path / "plain", ATTENTION)
    with pytest.raises(InputError, match=r"lora_rank=8, but .* have 3"):
        targets(
            job, models("llama"), model__lora_adapter_path=tmp_path / "plain", model__lora_rank=8
        )
