"""The settings of verl's scripts for geo3k plan, and train once they are scaled down."""

import json
from io import BytesIO

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hybrid3d.cli import main
from hybrid3d.rewards import compute_score
from tests import ranks, tiny
from tests.vision import tiny_vlm

SOURCE = "hiyouga/geometry3k"
COMMON = """
    algorithm={adv_estimator:grpo,use_kl_in_reward:false}
    data={train_files:/no/geo3k/train.parquet,val_files:/no/geo3k/test.parquet,image_key:images}
    data={train_batch_size:512,max_prompt_length:1024,max_response_length:2048}
    data={filter_overlong_prompts:true,truncation:error}
    @model.use_remove_padding=true @actor={optim:{lr:1e-6},ppo_mini_batch_size:128,entropy_coeff:0}
    @actor={use_kl_loss:true,kl_loss_coef:0.01,kl_loss_type:low_var_kl}
    @rollout={name:vllm,n:5,tensor_model_parallel_size:2,gpu_memory_utilization:0.6}
    trainer={balance_batch:true,n_gpus_per_node:8,nnodes:1,save_freq:20,test_freq:5}
    trainer={total_epochs:15,logger:[console,wandb]}
"""
BY_TOKENS = """
    @actor={use_dynamic_bsz:true,ppo_max_token_len_per_gpu:24576}
    @rollout={log_prob_use_dynamic_bsz:true,log_prob_max_token_len_per_gpu:24576}
    @ref={log_prob_use_dynamic_bsz:true,log_prob_max_token_len_per_gpu:24576}
"""
FSDP = """
    @model.enable_gradient_checkpointing=true @ref.fsdp_config.param_offload=true
    @actor.fsdp_config={param_offload:false,optimizer_offload:false}
    @rollout={enable_chunked_prefill:false,enforce_eager:false,free_cache_engine:true}
"""
FSDP2 = f"{BY_TOKENS} {FSDP} @actor.strategy=fsdp2 @model.use_fused_kernels=true"
SIZES = "tensor_model_parallel_size:2,pipeline_model_parallel_size:2,use_mbridge:true"
MEGATRON = f"""{BY_TOKENS} model_engine=megatron @model.use_fused_kernels=true
    @actor.megatron={{{SIZES}}} @ref.megatron={{{SIZES}}}"""
EXPERTS = f"""{BY_TOKENS.replace("24576", "4096")} model_engine=megatron
    @actor.ppo_micro_batch_size_per_gpu=1 @rollout.log_prob_micro_batch_size_per_gpu=1
    @ref.log_prob_micro_batch_size_per_gpu=1 @ref.megatron.param_offload=true
    @rollout.gpu_memory_utilization=0.7 trainer.critic_warmup=0
    @actor.megatron={{context_parallel_size:2,expert_model_parallel_size:8,use_mbridge:true}}
    @actor.megatron={{param_offload:true,optimizer_offload:true,grad_offload:true}}
    @actor.megatron.expert_tensor_parallel_size=1
    #optimizer={{optimizer_offload_fraction:1,overlap_cpu_optimizer_d2h_h2d:true}}
    #optimizer={{use_precision_aware_optimizer:true,optimizer_cpu_offload:true}}
    #layers={{moe_router_dtype:fp32,moe_enable_deepep:true,moe_token_dispatcher_type:flex}}
    #layers={{recompute_method:uniform,recompute_granularity:full,recompute_num_layers:1}}
    #layers={{gradient_accumulation_fusion:true,moe_permute_fusion:true}}"""
SCRIPTS = {  # Each has its model, its settings, and what becomes of the tower.
    "7B, FSDP": ("Qwen2.5-VL-7B", f"{FSDP2} @rollout.multi_stage_wake_up=true", "trained"),
    "7B, Megatron": ("Qwen2.5-VL-7B", MEGATRON, "trained"),
    "7B, frozen": (
        "Qwen2.5-VL-7B",
        f"""{FSDP} @actor={{freeze_vision_tower:true,ppo_micro_batch_size_per_gpu:10}}
        @rollout.log_prob_micro_batch_size_per_gpu=20 @ref.log_prob_micro_batch_size_per_gpu=20
        +@rollout.engine_kwargs.vllm.mm_processor_cache_gb=0""",
        "frozen",
    ),
    "7B, LoRA": (
        "Qwen2.5-VL-7B",
        f"""{BY_TOKENS} {FSDP} @rollout.free_cache_engine=false @model.exclude_modules=.*visual.*
        @model={{lora_rank:64,lora_alpha:32,target_modules:all-linear}}""",
        "frozen",
    ),
    "8B, FSDP": ("Qwen3-VL-8B", FSDP2, "trained"),
    "8B, Megatron": ("Qwen3-VL-8B", MEGATRON, "trained"),
    "30B": (  # The script also has two losses that balance experts, which are refused.
        "Qwen3-VL-30B-A3B",
        f"""{EXPERTS} @rollout.tensor_model_parallel_size=4
        @actor.megatron={{tensor_model_parallel_size:2,pipeline_model_parallel_size:1}}""",
        "trained",
    ),
    "235B": (
        "Qwen3-VL-235B-A22B",
        f"""{EXPERTS} @rollout.tensor_model_parallel_size=16 trainer.nnodes=8
        @actor.megatron={{tensor_model_parallel_size:4,pipeline_model_parallel_size:8}}
        #layers.account_for_loss_in_pipeline_split=true
        #layers.account_for_embedding_in_pipeline_split=true""",
        "trained",
    ),
}


def arguments_of(script, more=""):
    model, settings, _ = SCRIPTS[script]
    text = f"{COMMON} @model.path=Qwen/{model}-Instruct {settings} {more}"
    text = text.replace("#optimizer", "+@actor.optim.override_optimizer_config")
    text = text.replace("#layers", "+@actor.megatron.override_transformer_config")
    return text.replace("@", "actor_rollout_ref.").split()


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_plans_without_its_model_or_its_data(script, capsys):
    assert main(["plan", *arguments_of(script)]) == 0
    printed, notices = capsys.readouterr()
    assert f"parameters; {SCRIPTS[script][2]}\n" in printed
    assert "image_key" not in notices
    if "Megatron" in script:  # They have large micro-batches, and no recomputation.
        assert "set actor_rollout_ref.model.enable_gradient_checkpointing=true" in printed
        assert (
            main(["plan", *arguments_of(script, "@model.enable_gradient_checkpointing=true")]) == 0
        )
        printed = capsys.readouterr().out
    assert "\nfits" in printed


@pytest.mark.parametrize(
    ("response", "score"),
    [
        (r"<think>a</think> so \boxed{2\sqrt{5}}.", 1),
        ("<think>\n</think>\n" r"\boxed{3} or rather \boxed{\sqrt{20}}", 1),
        (r"\boxed{2 \sqrt 5}", 0.9),
        (r" <think>a</think>\boxed{2\sqrt{5}}", 0.9),
        (r"<think>\boxed{2\sqrt{5}}</think>", 0.9),
        (r"<think>a</think>\boxed{4.47}", 0.1),
        (r"<think>a</think>\boxed{2", 0),
        ("<think>" + "</think>\\boxed{" * 3000, 0),
    ],
    ids=range(8),
)
def test_the_scorer_gives_nine_tenths_for_the_answer_and_one_for_the_format(response, score):
    scored = compute_score(SOURCE, response, r"2 \sqrt { 5 }")
    assert scored["score"] == pytest.approx(score)
    assert scored["acc"] == (score > 0.5)


def write_geo3k(path, count):
    """Write rows as verl's preprocessing does, with generated pictures."""
    rows = []
    for index in range(count):
        file = BytesIO()
        tiny_vlm.picture(index, 8 + 4 * index, 12).convert("RGBA").save(file, "PNG")
        row = {
            "data_source": SOURCE,
            "prompt": [{"role": "user", "content": "<image>Find x."}],
            "images": [{"bytes": file.getvalue(), "path": None}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": "3"},
            "extra_info": {"split": path.stem, "index": index, "answer": "3"},
        }
        rows.append(row)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def with_boxed_words(folder):
    """Make some of a tiny model's tokens boxed answers, so that random responses score."""
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    for number, name in enumerate(name for name in list(vocab) if name.startswith("<unused")):
        vocab["\\boxed{3}" + "." * number] = vocab.pop(name)
    path.write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("script", "family", "size"), [("7B, Megatron", "qwen2_5_vl", 4), ("8B, FSDP", "qwen3_vl", 2)]
)
def test_a_script_trains_a_tiny_model_on_rows_in_geo3ks_form(script, family, size, tmp_path):
    model = with_boxed_words(tiny_vlm.write_model(tmp_path / "model", family))
    smaller = f"""
        @model.path={model} data.train_files={write_geo3k(tmp_path / "train.parquet", 4)}
        data.val_files={write_geo3k(tmp_path / "test.parquet", 2)}
        data={{train_batch_size:4,max_prompt_length:128,max_response_length:8}}
        @actor.ppo_mini_batch_size=2 @actor.optim.lr=1e-4 reward.num_workers=1
        trainer={{n_gpus_per_node:{size},total_epochs:2,logger:[console]}}
        trainer.default_local_dir={tmp_path / "run"} trainer.rollout_data_dir={tmp_path / "dumps"}
    """
    ranks.run(size, ranks.just_fit, arguments_of(script, smaller))

    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    steps = [row for row in metrics if "actor/grad_norm" in row]
    assert len(steps) == 2
    assert all(
        row["actor/grad_norm"] > 0 and row["rollout/logprob_diff_max"] < 1e-4 for row in steps
    )
    assert f"val-core/{SOURCE}/acc/mean@1" in metrics[-1]
    dumped = tiny.read_lines(tmp_path / "dumps/1.jsonl")
    assert {row["score"] for row in dumped} >= {0, 0.9}
    assert all((row["score"] > 0.5) == ("\\boxed{3}" in row["output"]) for row in dumped)
    digests = {row["images"][0]["digest"] for row in dumped}
    kept = json.loads((tmp_path / "run/kept_samples/1.training.json").read_text())
    assert len(digests) == 4
    assert set(kept["thumbnails"]) == {digest[:12] for digest in digests}
