"""Config files, overrides, and the checks of a job as a whole."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid3d.config import effects, load_config, spellings
from hybrid3d.config.load import dump_config
from hybrid3d.config.sources import parse_value
from hybrid3d.config.spellings import KEYS
from hybrid3d.errors import InputError
from hybrid3d.parallel_state.environment import Place, find_place, prepare_environment, rendezvous
from hybrid3d.parallel_state.world import World
from hybrid3d.planner.job import resolve
from hybrid3d.planner.summary import summarize
from hybrid3d.runs.folder import check_writable

CLEAN = "actor_rollout_ref:\n  actor:\n    optim: {lr: 1e-5}\ntrainer.experiment_name: é\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace("1e-5", "'1e-5'").encode(),
        ("---\n# note\n" + CLEAN.replace("1e-5", "0.00001")).encode(),
    ],
)
def test_f35_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "c.yaml").write_bytes(content)
    config = load_config([str(tmp_path / "c.yaml")])
    assert (config.actor.optim.lr, config.trainer.experiment_name) == (1e-5, "é")


def test_overrides_follow_hydra(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNS", "/scratch")
    (tmp_path / "c.yaml").write_text(
        "data: {seed: 5, train_batch_size: 512}\ncritic: {optim: {lr: 1}}"
    )
    config = load_config(
        [
            str(tmp_path / "c.yaml"),
            "actor_rollout_ref.actor.optim.lr=1e-6",
            "~critic.optim",
            "data.seed=6",
            "++data.seed=7",
            "data.shuffle=False",
            "data.train_files=['a b.parquet', \"c,d.parquet\"]",
            "data.val_files=e.parquet",
            "trainer.experiment_name='007'",
            "data.max_response_length=${data.train_batch_size}",
            "trainer.default_local_dir=${oc.env:RUNS}/${data.seed}",
            "+custom_reward_function.reward_kwargs={limit:3, off:null}",
            "actor_rollout_ref.model.custom_chat_template={{ m['a: b'] }}",
        ]
    )
    assert (config.actor.optim.lr, config.critic.optim.lr) == (1e-6, 1e-5)
    assert (config.data.seed, config.rollout.seed, config.data.shuffle) == (7, 7, False)
    assert config.data.train_files + config.data.val_files == [
        "a b.parquet",
        "c,d.parquet",
        "e.parquet",
    ]
    assert (config.trainer.experiment_name, config.trainer.default_local_dir) == (
        "007",
        "/scratch/7",
    )
    assert config.data.max_response_length == 512
    assert load_config(["data.max_response_length=7"]).reward.reward_kwargs.max_resp_len == 7
    assert config.reward.custom_reward_function.reward_kwargs == {"limit": 3, "off": None}
    assert config.model.custom_chat_template == "{{ m['a: b'] }}"


words = st.text("ab ,:[]{}'=/.-1é", max_size=6)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | words
)


@given(
    st.recursive(
        scalars, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=8
    )
)
def test_any_value_written_as_json_reads_back(value):
    assert parse_value(json.dumps(value, ensure_ascii=False)) == value


@given(st.sampled_from(sorted(KEYS)), st.text("a1-.e[]{}:,'\"$ ", max_size=8))
def test_any_override_gives_a_config_or_names_its_key(key, text):
    try:
        load_config([f"{key}={text}"])
    except InputError as error:
        assert key in str(error)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "actor_rollout_ref.actor.optim.lrr=1",
            r"did you mean actor_rollout_ref\.actor\.optim\.lr\?",
        ),
        ("train_batch_size=4", r"did you mean data\.train_batch_size\?"),
        ("strategy=fsdp2", r"did you mean actor_rollout_ref\.strategy\?"),
        ("critic.fsdp.param_ofload=true", r"key critic\.fsdp\.param_o.* critic\.fsdp_config\.para"),
        ("critic.optim.optimizer_impl=bitsandbytes.optim", "other than AdamW"),
        ("critic.optim.zero_indexed_step=false", "schedule"),
        ("critic.fsdp.qat.enable=true", "quantization"),
        ("data.tokenizer=another", "a tokenizer other than"),
        ("actor_rollout_ref.ref.model.path=another", "a reference other than"),
        ("data.train_batch_size=2.5", r"data\.train_batch_size: .*integer"),
        ("data.train_batch_size=true", r"data\.train_batch_size: .*number"),
        ("actor_rollout_ref.actor.optim.lr=nan", r"optim\.lr: .*finite"),
        ("actor_rollout_ref.rollout.name=sglang", r"rollout\.name: .*vllm"),
        ("actor_rollout_ref.model.lora_rank=8", "lora_rank=8: .* LoRA"),
        ("+actor_rollout_ref.model.override_config.tie_word_embeddings=False", "config.json"),
        ("+actor_rollout_ref.model.override_config.rope_scaling=null", "config.json"),
        ("+actor_rollout_ref.model.override_config.attention_dropout=0.1", "dropout"),
        ("actor_rollout_ref.rollout.do_sample=False", "greedy"),
        ("actor_rollout_ref.rollout.response_length=128", "max_response_length"),
        ("critic.checkpoint.load_contents=[model]", "a part of a checkpoint"),
        ("~data.sede", r"did you mean data\.seed\?"),
        ("actr_rollout_ref.actor.strategy=megatron", "unknown key"),
        ("data={zzz:1,sede:2}", r"zzz; the nearest is .*\n.*sede; did you mean"),
        ("trainer.logger=consle", "trainer.logger: 'consle'"),
        ("data=3", "data is a section"),
        ("data.seed=${data.seed}", "refers to itself"),
        ("missing.yaml", "missing.yaml: No such file"),
    ],
)
def test_f35_bad_settings_are_named(override, message):
    with pytest.raises(InputError, match=message):
        load_config([override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("data:\n\tseed: 1", "line 2"),
        ("data: {seed: 1}\ndata: {shuffle: no}", "line 2: 'data' is set twice"),
        ("- a", "key: value"),
        (
            "a: &a [1,1,1,1,1,1,1,1,1]\n"
            + "".join(
                f"{y}: &{y} [{', '.join([f'*{x}'] * 9)}]\n"
                for x, y in zip("abcdefgh", "bcdefghi", strict=True)
            ),
            "at most",
        ),
        ("a: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_bad_files_are_named(content, message, tmp_path):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(InputError, match=rf"c\.yaml.*{message}"):
        load_config([str(tmp_path / "c.yaml")])


def test_f35_keys_without_effect_are_reported_and_others_are_not():
    idle = [
        "critic.optim.lr=1e-4",
        "actor_rollout_ref.actor.kl_loss_coef=0.1",
        "actor_rollout_ref.actor.fsdp_config.forward_prefetch=true",
        "actor_rollout_ref.model.use_remove_padding=false",
        "actor_rollout_ref.model.lora_rank=0",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=99",
        "ray_kwargs.ray_init.num_cpus=4",
        "actor_rollout_ref.ref.fsdp_config.dtype=float32",
        "actor_rollout_ref.model.override_config.attention_dropout=0.",
        "actor_rollout_ref.model.override_config.use_cache=False",
        "actor_rollout_ref.model.override_config.moe_config.freeze_moe_router=False",
        "actor_rollout_ref.rollout.response_length=${data.max_response_length}",
        "actor_rollout_ref.actor.checkpoint.load_contents=[model,optimizer,extra]",
        "actor_rollout_ref.actor.optim.lr_warmup_init=1e-8",
        "actor_rollout_ref.actor.optim.lr_decay_steps=7",
        "actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-sum",
    ]
    acting = [
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2",
        "actor_rollout_ref.actor.fsdp_config.optimizer_offload=true",
        "actor_rollout_ref.actor.clip_ratio=0.1",
        "actor_rollout_ref.actor.policy_loss.loss_mode=gspo",
        "actor_rollout_ref.rollout.n=2",
        "+actor_rollout_ref.model.override_config.rope_theta=1",
        "~actor_rollout_ref.model.override_config.rope_theta",
    ]
    notices = []
    config = load_config(idle + acting, notices)
    reported = [key for notice in notices for key in notice.partition("): ")[2].split(", ")]
    assert sorted(reported) == sorted(setting.partition("=")[0] for setting in idle)
    assert config.actor.megatron.optimizer_offload and config.model.dtype is None
    assert (config.actor.clip_ratio_low, config.actor.clip_ratio_high) == (0.1, 0.1)


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_spellings_a_null_erases_nothing_and_the_loser_is_reported(order, tmp_path):
    old = "custom_reward_function: {path: null, name: old}"
    new = "reward: {custom_reward_function: {path: my.py, name: new}}"
    (tmp_path / "c.yaml").write_text("\n".join([old, new][::order]))
    function = load_config([str(tmp_path / "c.yaml")], notices := []).reward.custom_reward_function
    assert (function.path, function.name) == ("my.py", "old")
    assert [text.partition("): ")[2] for text in notices] == ["reward.custom_reward_function.name"]
    config = load_config([str(tmp_path / "c.yaml"), "custom_reward_function.path=null"])
    assert config.reward.custom_reward_function.path is None


names = st.text("ab.1", min_size=1, max_size=3)


@given(st.recursive(st.integers(), lambda inner: st.dictionaries(names, inner), max_leaves=5))
def test_a_rewards_argument_arrives_as_it_was_written(value):
    config = load_config([f"+custom_reward_function.reward_kwargs.w={json.dumps(value)}"])
    assert config.reward.custom_reward_function.reward_kwargs == {"w": value}


@pytest.mark.parametrize(
    ("granularity", "more", "acts"),
    [
        ("full", [], True),
        ("selective", [], False),
        ("full", ["enable_gradient_checkpointing=false"], False),
    ],
)
def test_megatrons_spelling_of_recomputation_acts_or_is_reported(
    granularity, more, acts, models, job
):
    key = "actor_rollout_ref.actor.megatron.override_transformer_config.recompute_granularity"
    config = load_config([*job(models("llama")), f"+{key}={granularity}", *more], notices := [])
    assert resolve(config, 1).actor.recompute == acts != (key in "".join(notices))


def test_the_tables_name_real_keys():
    for own in [*spellings.ALIASES.values(), *spellings.FOLLOWS]:
        assert any(f"{key}.".startswith(f"{spellings.full(own)}.") for key in KEYS), own
    for patterns, *_ in effects.IDLE:
        for pattern in patterns.split():
            assert any(spellings.matches(key, pattern) for key in KEYS), pattern


def test_a_saved_config_loads_as_itself_and_its_derived_keys_still_follow(tmp_path):
    budget, notices = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu", []
    config = load_config([f"{budget}=100", "algorithm.adv_estimator=remax"])
    (tmp_path / "c.yaml").write_text(dump_config(config))
    assert load_config([str(tmp_path / "c.yaml")], notices).model_dump() == config.model_dump()
    assert notices == []
    assert (
        load_config([str(tmp_path / "c.yaml"), f"{budget}=7"]).critic.ppo_max_token_len_per_gpu
        == 14
    )


def test_names_stay_text_and_odd_settings_get_a_notice():
    notices = []
    settings = [
        "trainer.experiment_name=1.10",
        "algorithm.adv_estimator=grpo",
        "trainer.logger=[mlflow]",
    ]
    assert load_config(settings, notices).trainer.experiment_name == "1.10"
    assert "mlflow in trainer.logger" in notices[0] and "rollout.n is 1" in notices[1]


@pytest.mark.parametrize("dp", [1, 2])
def test_f34_the_batch_arithmetic_is_stated(dp, models, job):
    overrides = job(models("llama"), data__train_batch_size=8, actor__ppo_mini_batch_size=4)
    text = "\n".join(summarize(resolve(load_config(overrides), dp), "CPU", "float32"))
    assert "8 prompts x 4 samples = 32 responses" in text
    assert (
        f"2 updates of 16 responses (4 prompts) per step; up to {16 * 60 // dp} tokens per" in text
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"data__train_batch_size": 8, "actor__ppo_mini_batch_size": 3},
            "ppo_mini_batch_size=3 .*=8",
        ),
        (
            {"data__train_batch_size": 8, "actor__ppo_mini_batch_size": 16},
            "ppo_mini_batch_size=16 .*=8",
        ),
        ({"tp": 3}, "tensor_model_parallel_size=3 does not divide the model's attention heads"),
        ({"tp": 4, "pp": 2}, r"4 x 2 does not divide the number of ranks \(12\)"),
        ({"pp": 4}, "pipeline_model_parallel_size=4: 3 layers"),
        ({"gen_tp": 8}, r"rollout\.tensor_model_parallel_size=8"),
        ({"actor__use_dynamic_bsz": False}, "ppo_micro_batch_size_per_gpu"),
        ({"data__max_response_length": 999}, "max_response_length = 1047 .* 256 positions"),
        ({"rollout__engine_kwargs__vllm__quantization": "fp8"}, "vllm.quantization"),
        ({"algorithm__adv_estimator": "gae", "critic__enable": False}, "critic.enable"),
        ({"actor__strategy": "fsdp2", "actor__fsdp_config__fsdp_size": 5}, r"=5 .* DP \(12\)"),
        ({"actor__strategy": "fsdp2", "model__fp8": True}, "fp8=true needs .*strategy=megatron"),
        ({"model__path": "/no/such"}, "model.path: there is no folder"),
    ],
)
def test_f34_a_job_that_does_not_fit_together_is_refused_by_name(changes, message, models, job):
    with pytest.raises(InputError, match=message):
        resolve(load_config(job(models("llama"), **changes)), 12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type 'dynamic'"),
        (
            {"rope_parameters": {"rope_type": "yarn", "factor": 2, "attention_factor": 2}},
            "attention_factor",
        ),
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"model_type": "qwen2"}, "head_dim=16"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_f6_a_model_that_would_be_computed_wrongly_is_refused(
    changes, message, models, job, tmp_path
):
    path = shutil.copytree(models("llama"), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=rf"config\.json: .*{message}"):
        resolve(load_config(job(path.parent)), 1)


def test_an_output_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"trainer\.rollout_data_dir: cannot make"):
        folders = f"trainer={{default_local_dir:{tmp_path},rollout_data_dir:{tmp_path}/file/x}}"
        check_writable(load_config([folders]).trainer)


def test_ranks_under_torchrun_and_srun(monkeypatch):
    torchrun = {"RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "8"}
    srun = {"SLURM_PROCID": "3", "SLURM_LOCALID": "3", "SLURM_JOB_ID": "77"}
    srun |= {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1"}
    assert find_place(srun | torchrun) == Place(9, 16, 1, 8)
    assert find_place(srun) == Place(3, 4, 3, 4)
    wrapped = {"RANK": "9", "WORLD_SIZE": "16", "MASTER_ADDR": "node1"}
    two_nodes = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2"}
    for known in two_nodes, {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}:
        assert find_place(wrapped | known) == Place(9, 16, 1, 8)
    with pytest.raises(InputError, match="LOCAL_WORLD_SIZE"):
        find_place(wrapped)
    assert find_place({}) == Place(0, 1, 0, 1)
    assert rendezvous(find_place(srun), srun) == "tcp://127.0.0.1:20077"

    environment = {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True,pinned_num_register_threads:2"
    }
    monkeypatch.setattr("os.environ", environment)
    assert "expandable_segments" in prepare_environment(Place(0, 1, 0, 1))[0]
    assert environment["PYTORCH_CUDA_ALLOC_CONF"] == "pinned_num_register_threads:2"
    assert environment["GLOO_SOCKET_IFNAME"] == "lo"


@pytest.mark.parametrize(
    ("groups", "ranks_on_device", "visible", "expected"),
    [
        ([[0, 2], [1, 3], [4, 6], [5, 7]], 1, 4, True),
        ([[0, 2, 4, 6], [1, 3, 5, 7]], 1, 4, False),
        ([[0, 1], [2, 3], [4, 5], [6, 7]], 1, 1, False),
        ([[0, 1], [2, 3], [4, 5], [6, 7]], 2, 4, False),
    ],
    ids=["plain", "across nodes", "a GPU per task", "shared GPUs"],
)
def test_vllm_reduces_through_peer_memory_only_where_it_can(
    groups, ranks_on_device, visible, expected
):
    world = World(0, 8, 4, None, ranks_on_device, None, None, visible)
    assert world.has_peer_access(groups) == expected
