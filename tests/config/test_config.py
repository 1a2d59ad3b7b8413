"""Config files, overrides, and the checks of a job as a whole."""

import json
import shutil
import subprocess
import sys
from dataclasses import fields
from operator import attrgetter

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import OverrideParseException
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from hybrid3d.cli import main
from hybrid3d.config import load_config, vllm_arguments
from hybrid3d.config.defaults import DERIVED_DEFAULTS
from hybrid3d.config.dump import dump_config
from hybrid3d.config.inactive import INACTIVE
from hybrid3d.config.keys import KEYS, OPEN_SECTIONS, full, matches
from hybrid3d.config.overrides import parse_value
from hybrid3d.config.verl.aliases import ALIASES
from hybrid3d.config.verl.other_keys import ROWS, find_row
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.job.summary import summarize
from hybrid3d.parallel_state.environment import Place, find_place, prepare_environment, rendezvous
from hybrid3d.runs.folder import check_writable
from tests import ROOT

ROLLOUT = "actor_rollout_ref.rollout"
VLLM = f"{ROLLOUT}.engine_kwargs.vllm"
KWARGS = "reward.custom_reward_function.reward_kwargs"
RECIPES = sorted((ROOT / "configs").glob("*.yaml"))
seeded = settings(derandomize=True, deadline=None, max_examples=200)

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
def test_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "c.yaml").write_bytes(content)
    config = load_config([str(tmp_path / "c.yaml")])
    assert (config.actor.optim.lr, config.trainer.experiment_name) == (1e-5, "é")


def test_overrides_of_each_form_are_applied_after_the_file(tmp_path, monkeypatch):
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


@seeded
@given(
    st.recursive(
        scalars, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=8
    )
)
def test_any_value_written_as_json_reads_back(value):
    assert parse_value(json.dumps(value, ensure_ascii=False)) == value


@seeded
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
        ("critic.model.lora_rank=8", "lora_rank=8: .* LoRA"),
        ("actor_rollout_ref.model.lora.dropout=0.1", "dropout"),
        ("+actor_rollout_ref.ref.model.override_config.tie_word_embeddings=False", "config.json"),
        ("+actor_rollout_ref.model.override_config.attention_dropout=0.1", "dropout"),
        ("actor_rollout_ref.rollout.do_sample=False", "greedy"),
        ("actor_rollout_ref.rollout.response_length=128", "max_response_length"),
        ("critic.checkpoint.load_contents=[model]", "a part of a checkpoint"),
        ("~data.sede", r"did you mean data\.seed\?"),
        ("actr_rollout_ref.actor.strategy=megatron", "unknown key"),
        ("data={zzz:1,sede:2}", r"zzz\n.*sede; did you mean"),
        ("trainer.logger=consle", "trainer.logger: 'consle'"),
        ("data=3", "data is a section"),
        ("data.seed=${data.seed}", "refers to itself"),
        ("missing.yaml", "missing.yaml: No such file"),
    ],
)
def test_bad_settings_are_named(override, message):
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


def test_keys_without_effect_are_reported_and_others_are_not():
    idle = [
        "critic.optim.lr=1e-4",
        "actor_rollout_ref.actor.kl_loss_coef=0.1",
        "actor_rollout_ref.actor.fsdp_config.forward_prefetch=true",
        "actor_rollout_ref.model.use_remove_padding=false",
        "actor_rollout_ref.model.lora_alpha=4",
        "distillation.distillation_loss.topk=4",
        "data.max_length=9",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=99",
        "ray_kwargs.ray_init.num_cpus=4",
        "actor_rollout_ref.rollout.skip_special_tokens=false",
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
    config = load_config([*idle, *acting, "model_engine=megatron"], notices)
    assert "gspo" in notices.pop()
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


@seeded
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


def reward_argument(text, *more):
    """Return what a reward function gets for an argument that an override sets to this text."""
    config = load_config([*more, f"+{KWARGS}.x={text}"])
    return config.reward.custom_reward_function.reward_kwargs["x"]


def refusal(arguments):
    with pytest.raises(InputError) as caught:
        load_config([str(argument) for argument in arguments])
    return str(caught.value)


MALFORMED = """
    [1,2  [1,,2]  [,1]  [1,]  [,]  1,2]  [1]]  [[1]  [1][2]  [1]x  [1}  (1,2)  a]  a(  a}
    {a:1  {a}  {a:}  {:1}  {a:1,}  {a:1,,b:2}  {a:1}}  {a:[1}  {[a]:1}  {a=1}  ${a
    'a  "a'  'a'b  'a''b'  ['a]  ['a','b]  ['a',b']  ['a''b']
"""


def read_by_hydra(text):
    (override,) = OverridesParser.create().parse_overrides([f"x={text}"])
    return override.value()


@pytest.mark.parametrize("text", [*MALFORMED.split(), "1 data.seed=2"])
def test_a_value_that_hydra_finds_malformed_is_refused_by_name(text):
    with pytest.raises(OverrideParseException):
        read_by_hydra(text)
    assert refusal([f"+{KWARGS}.x={text}"]).startswith(f"{KWARGS}.x: ")


@pytest.mark.parametrize("text", ["1,2", "range(1,3)", "int(3)"])
def test_hydras_sweeps_and_functions_are_refused_by_name(text):
    assert read_by_hydra(text) != text
    assert refusal([f"+{KWARGS}.x={text}"]).startswith(f"{KWARGS}.x: ")


def test_files_and_overrides_are_merged_as_hydra_merges_them(tmp_path):
    def write(name, defaults, arguments):
        tree = {"reward": {"custom_reward_function": {"reward_kwargs": arguments}}}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"defaults": defaults} | tree))

    write("base", ["_self_"], {"a": 1, "b": 1, "list": [1, 2], "dict": {"x": 1, "y": 1}})
    write("late", ["_self_"], {"b": 3, "dict": {"z": "${..a}"}})
    write("main", ["base", "_self_", "late"], {"a": 2, "b": 2, "list": [3], "dict": {"y": 2}})
    overrides = [f"{KWARGS}.a=4", f"+{KWARGS}.new=[a,1]", f"++{KWARGS}.dict={{x:5,w:6}}"]
    with initialize_config_dir(str(tmp_path)):
        by_hydra = OmegaConf.select(compose("main", overrides), KWARGS)
    config = load_config(["-cp", str(tmp_path), "-cn", "main", *overrides])
    ours = config.reward.custom_reward_function.reward_kwargs
    assert ours == OmegaConf.to_container(by_hydra, resolve=True)
    assert ours["dict"] == {"x": 5, "y": 2, "z": 4, "w": 6}


@pytest.mark.parametrize("text", ["[a,b", "[a,,b]", "['a','b]", "'a", "choice(a,b)", "{}"])
@pytest.mark.parametrize("key", ["data.train_files", "trainer.experiment_name"])
def test_a_malformed_value_is_not_taken_for_a_name(key, text):
    assert refusal([f"{key}={text}"]).startswith(f"{key}: ")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[ 1 , [a b], {k: 'x,y'} ]", [1, ["a b"], {"k": "x,y"}]),
        (r"lr\=1\,2", "lr=1,2"),
        (r"'a\'b\\'", "a'b\\"),
        ("[007,1_000,.5,1e3,NULL,http://a:1]", ["007", 1000, 0.5, 1000.0, None, "http://a:1"]),
        ("", ""),
    ],
)
def test_a_value_is_read_as_hydra_reads_it(text, value):
    assert repr(reward_argument(text)) == repr(read_by_hydra(text)) == repr(value)


@pytest.mark.parametrize("text", ["~/é/lr=1e-6", "a,b", "run[1] (it's #2)", "1" * 200, "True"])
def test_a_name_needs_no_quotes(text):
    config = load_config([f"trainer.experiment_name={text}", f"data.train_files={text}"])
    assert (config.trainer.experiment_name, config.data.train_files) == (text, [text])


@pytest.mark.parametrize(
    "text", ["{% for m in x %}[{{ m }},{% endfor %}", "[INST] ${{ m }} ${a} [/INST]", "{# a: b #}"]
)
def test_a_chat_template_is_taken_as_it_is(text):
    for written in text, f"'{text}'":
        config = load_config([f"actor_rollout_ref.model.custom_chat_template={written}"])
        assert config.model.custom_chat_template == text


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${oc.select:data.seed,9}", 5),
        ("${oc.select:data.max_prompt_length,9}", 512),
        ("${oc.select:data.gen_batch_size,9}", 1024),
        ("${oc.select:trainer.total_training_steps,9}", None),
        ("${oc.select:no.such,9}", 9),
        ("${oc.select:no.such}", None),
        ("${oc.select: no.such , 'a,}' }", "a,}"),
        ("${oc.select:no.such,[1,{a:2}]}", [1, {"a": 2}]),
        ("${oc.select:no.such,${oc.select:nor.this,${data.seed}}}", 5),
        ("${oc.env:UNSET,null}", None),
        ("${oc.env:UNSET,}", ""),
        ("${oc.env:UNSET,${oc.env:NAME}}/a", "seed/a"),
        ("${data.${oc.env:NAME}}", 5),
        ("${oc.decode:${oc.env:UNSET,'[1,2]'}}", [1, 2]),
        ("${.y[1]}-${ ..name }-${.y.0}", "8-compute_score-7"),
        ("[${..y.0}]", [7]),
        (r"'\${data.seed} \\${data.seed}'", r"${data.seed} \5"),
        ("${.y[-1]}", 8),
        ("${oc.coerce:int,${oc.env:UNSET,'12'}}", 12),
        ("${oc.coerce:bool,yes}", True),
        ("${oc.coerce:str,${data.seed}}", "5"),
        ("${oc.create:{a:${data.seed}}}", {"a": 5}),
        ("${oc.create:'a: [1, b]'}", {"a": [1, "b"]}),
        ("${oc.dict.keys:.d}", ["q", "p"]),
        ("${oc.dict.values:.d}", [1, 5]),
    ],
)
@pytest.mark.filterwarnings("ignore:In the sequence")  # OmegaConf's, about the empty default
def test_an_interpolation_is_resolved_as_by_omegaconf(text, value, monkeypatch):
    monkeypatch.setenv("NAME", "seed")
    monkeypatch.delenv("UNSET", raising=False)
    others = "data.seed=5", f"+{KWARGS}.y=[7,8]", f"+{KWARGS}.d={{q:1,p:${{data.seed}}}}"
    tree = OmegaConf.create(load_config(others).model_dump(mode="json"))
    OmegaConf.update(tree, f"{KWARGS}.x", parse_value(text))
    by_omegaconf = OmegaConf.to_container(OmegaConf.select(tree, KWARGS), resolve=True)["x"]
    assert repr(reward_argument(text, *others)) == repr(by_omegaconf) == repr(value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${oc.env:UNSET,3}", 3),
        ("${oc.env:NAME,${oc.env:UNSET}}", "seed"),
        ("${oc.env:UNSET, ~/données/${data.seed}}", "~/données/1"),
        ("${oc.select:no.such,${oc.env:UNSET,http://judge/v1?n=1&m=2}}", "http://judge/v1?n=1&m=2"),
    ],
)
def test_a_default_keeps_its_type_needs_no_quotes_and_is_evaluated_only_if_used(
    text, value, monkeypatch
):
    monkeypatch.setenv("NAME", "seed")
    monkeypatch.delenv("UNSET", raising=False)
    assert reward_argument(text) == value


def test_a_config_cannot_call_a_registered_resolver_or_import_a_module(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise AssertionError('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "converts only to" in refusal(["data.seed=${oc.coerce:planted.Kind,1}"])
    OmegaConf.register_resolver("one", lambda: 1)
    try:
        assert "resolver one is not supported" in refusal(["data.seed=${one:}"])
    finally:
        OmegaConf.clear_resolver("one")


def test_a_config_without_references_does_not_wait_for_omegaconf():
    script = (
        "import sys; from hybrid3d.config import load_config; load_config(['data.seed=2']); "
        "assert 'omegaconf' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("${now:%Y}", "resolver now is not supported"),
        ("a${eval:'1+${data.seed}'}", "resolver eval"),
        ("${oc.select:a,1,2}", "3 arguments"),
        ("${oc.select:data,1}", "is a section"),
        ("${.nothing}", "is not set"),
        ("${}", "does not name a key"),
        ("${data.${data.shuffle}}", "a name that is not text"),
        ("${oc.coerce:int,a}", "cannot convert its value to int"),
        ("${oc.create:1}", "takes a list or a dict"),
        ("${oc.dict.keys:data.seed}", "neither a section nor a dict"),
        ("'a${data.seed'", "not closed"),
        ("???", "must be given"),
    ],
)
def test_an_interpolation_that_cannot_be_resolved_is_refused_by_name(text, message):
    found = refusal([f"trainer.experiment_name={text}"])
    assert found.startswith("trainer.experiment_name: ") and message in found


def test_an_interpolation_sets_any_key_as_a_plain_value_would(monkeypatch):
    monkeypatch.setenv("ONE", "1.0")
    monkeypatch.setenv("TEMPLATE", "{{ m }}")
    overrides = [
        "data.seed=${oc.select:no.such,null}",
        f"{ROLLOUT}.tensor_model_parallel_size=${{oc.select:no.such,auto}}",
        f"{ROLLOUT}.repetition_penalty=${{oc.env:ONE}}",
        "actor_rollout_ref.model.custom_chat_template=${oc.env:TEMPLATE}",
    ]
    config = load_config(overrides)
    assert (config.data.seed, config.model.custom_chat_template) == (1, "{{ m }}")
    assert "tensor_model_parallel_size" not in config.rollout.model_fields_set


syntax = [*"}{[],:.'\\a1", "${", "oc.select:", "oc.env:", "oc.decode:", "data.seed"]


@seeded
@given(st.lists(st.sampled_from(syntax), max_size=10).map("".join))
def test_any_value_is_refused_by_name_or_survives_being_saved(tmp_path_factory, text):
    try:
        config = load_config([f"+{KWARGS}.x={text}"])
    except InputError as error:
        assert f"{KWARGS}.x" in str(error)
    else:
        (path := tmp_path_factory.getbasetemp() / "saved.yaml").write_text(dump_config(config))
        assert load_config([str(path)]).model_dump() == config.model_dump()


@pytest.mark.parametrize("section", [ROLLOUT, f"{ROLLOUT}.val_kwargs"])
@pytest.mark.parametrize(
    ("name", "neutral", "other"),
    [
        ("repetition_penalty", "1.0", "1.1"),
        ("repetition_penalty", "1", "0"),
        ("presence_penalty", "0", "0.5"),
        ("frequency_penalty", "0.0", "-1"),
        ("min_p", "null", "0.1"),
        ("min_tokens", "0", "8"),
        ("logit_bias", "{}", "{7:1.5}"),
    ],
)
def test_a_sampling_key_that_we_lack_is_accepted_only_if_neutral(section, name, neutral, other):
    config = load_config([f"+{section}.{name}={neutral}"], notices := [])
    assert config == load_config([]) and notices == []
    found = refusal([f"+{section}.{name}={other}"])
    assert found.startswith(f"{section}.{name}") and "does not support" in found


@pytest.mark.parametrize(
    "setting",
    [
        "override_generation_config={temperature:0.5}",
        "override_generation_config.repetition_penalty=1.1",
        "seed=3",
        "tokenizer_mode=slow",
        "limit_mm_per_prompt={image:0}",
        "model_impl=auto",
    ],
)
def test_a_vllm_argument_that_does_nothing_is_reported(setting):
    load_config([f"+{VLLM}.{setting}", f"+{VLLM}.block_size=32"], notices := [])
    name = setting.partition("=")[0].partition(".")[0]
    assert [notice.rpartition("): ")[2] for notice in notices] == [f"{VLLM}.{name}"]


@pytest.mark.parametrize(
    "setting",
    [
        "logits_processors=[my:Processor]",
        "spec_method=ngram",
        "model_impl=transformers",
        "kv_offloading_size=4",
        "generation_config=auto",
    ],
)
def test_a_vllm_argument_that_would_change_the_samples_is_refused(setting):
    assert refusal([f"+{VLLM}.{setting}"]).startswith(f"{VLLM}.{setting.partition('=')[0]}")


def test_a_key_that_a_vllm_argument_overrides_is_reported():
    load_config([f"{ROLLOUT}.enforce_eager=true", f"+{VLLM}.enforce_eager=false"], notices := [])
    assert notices == [
        f"no effect (engine_kwargs.vllm.enforce_eager wins): {ROLLOUT}.enforce_eager"
    ]


def test_the_tables_of_vllm_arguments_name_each_of_the_engines_once():
    from vllm import EngineArgs

    rows = [vllm_arguments.RESERVED, vllm_arguments.PASSED_ON]
    names = " ".join([*rows, *vllm_arguments.UNSUPPORTED, *vllm_arguments.NO_EFFECT]).split()
    assert sorted(names) == sorted(field.name for field in fields(EngineArgs))
    assert set(names).isdisjoint(" ".join(vllm_arguments.NOT_THE_ENGINES).split())


def doubling(first, form):
    """Return overrides of 14 keys, each of which refers to the one before it 4 times."""
    rest = (f"+{KWARGS}.k{i + 1}=" + form.replace("@", f"${{.k{i}}}") for i in range(14))
    return [f"+{KWARGS}.k0={first}", *rest]


ABSURD_OVERRIDES = {
    "deep list": ([f"+{KWARGS}.x=" + "[" * 5000 + "]" * 5000], "32 deep"),
    "deep dict": ([f"+{KWARGS}.x=" + "{a:" * 5000 + "1" + "}" * 5000], "32 deep"),
    "deep key": ([f"+{KWARGS}" + ".a" * 400 + "=1"], "32 parts"),
    "long key": (["a" * 100_000 + "=1"], "1000 characters"),
    "long list": (["data.train_files=[" + "a," * 20_000 + "a]"], "10000 values"),
    "nested references": (["data.seed=" + "${" * 5000 + "a" + "}" * 5000], "32 deep"),
    "nested defaults": (["data.seed=" + "${oc.select:a," * 999 + "1" + "}" * 999], "32 deep"),
    "chain": ([f"+{KWARGS}.k{i}=${{.k{i + 1}}}" for i in range(2000)], "32 deep"),
    "growing text": (doubling("a" * 1000, "@@@@"), "may expand to at most"),
    "growing work": (doubling("''", "@@@@"), "may expand to at most"),
    "nesting behind quotes": (
        ["data.seed=" + "${oc.select:a,[']}'," * 3000 + "1" + "]}" * 3000],
        "32 deep",
    ),
    "long reference": (["data.seed=${oc.select:a,[" + "a," * 10**5 + "a]}"], "131072 characters"),
    "digits in a default": (["data.seed=${oc.select:a," + "9" * 5000 + "}"], "100 digits"),
    "digits": (["data.seed=" + "9" * 5000], "100 digits"),
    "digits in a list": ([f"+{KWARGS}.x=[0." + "9" * 5000 + "]"], "100 digits"),
    "long name": (["trainer.experiment_name=" + "a" * 100_000], "4096 characters"),
    "long path": (["actor_rollout_ref.model.path=" + "a" * 300], "255 bytes"),
    "long number key": (["data.seed=" + "a" * 100_000], "integer"),
    "long refused value": (["data.custom_cls.path=" + "a" * 100_000], "data set classes"),
    "long section value": (["data=" + "a" * 100_000], "is a section"),
    "long logger": (["trainer.logger=" + "a" * 4000], "is none of console"),
    "long file name": (["a" * 100_000], "too long"),
    "long option": (["-" * 100_000], "unknown option"),
    "cache": ([f"+{VLLM}.kv_cache_memory_bytes=lots"], "kv_cache_memory_bytes should be"),
}


@pytest.mark.parametrize("name", ABSURD_OVERRIDES)
def test_an_absurd_override_is_refused_in_a_short_message(name):
    arguments, message = ABSURD_OVERRIDES[name]
    assert message in (found := refusal(arguments)) and len(found) < 600


ABSURD_FILES = {
    "digits": ("data: {seed: " + "9" * 5000 + "}", "line 1: .*100 digits"),
    "hexadecimal digits": ("data: {seed: 0x" + "f" * 5000 + "}", "100 digits"),
    "sexagesimal digits": ("data: {seed: 1" + ":1" * 5000 + "}", "100 digits"),
    "no number": ("data: {seed: !!int a}", "not a valid int"),
    "deep": ("a: " + "[" * 5000 + "]" * 5000, "32 deep"),
    "circular": ("a: &a [*a]", "32 deep"),
    "merges": (
        "k0: &k0 {a: 1}\n"
        + "".join(f"k{i + 1}: &k{i + 1} {{<<: [*k{i}, *k{i}, *k{i}]}}\n" for i in range(14)),
        "10000 values",
    ),
    "repeated text": ("a: &a " + "x" * 10_000 + "\nb: [" + "*a," * 1000 + "]", "characters"),
    "long tag": ("a: !" + "x" * 10_000 + " 1", "constructor"),
    "many defaults": ("defaults: [" + "empty," * 100 + "]", "64 files"),
}


@pytest.mark.parametrize("name", ABSURD_FILES)
def test_an_absurd_file_is_refused_in_a_short_message(name, tmp_path):
    content, message = ABSURD_FILES[name]
    (tmp_path / "empty.yaml").touch()
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(InputError, match=rf"c\.yaml.*{message}") as caught:
        load_config([str(tmp_path / "c.yaml")])
    assert len(str(caught.value)) < 600


def test_only_the_first_unknown_keys_are_listed():
    lines = refusal([f"data.zz{i}=1" for i in range(50)]).splitlines()
    assert len(lines) == 21 and lines[-1] == "and 30 more unknown keys"


def test_every_whole_number_and_timeout_has_an_upper_limit():
    sizes = [key for key, field in KEYS.items() if field.annotation in (int, int | None)]
    for key in [*sizes, "reward.timeout"]:
        absurd = 10**20 if key.endswith("seed") else 10**12
        assert refusal([f"{key}={absurd}"]).startswith(f"{key}: should be less than or equal to")


def test_large_values_that_users_bring_are_within_the_limits():
    large = {
        "data.train_batch_size": 65536,
        "data.max_response_length": 10**6,
        "data.seed": 2**63,
        "trainer.total_epochs": 10**9,
        "trainer.save_freq": 9_999_999_999,
        "actor_rollout_ref.nccl_timeout": 10**7,
    }
    config = load_config([f"{key}={value}" for key, value in large.items()])
    assert attrgetter(*large)(config) == tuple(large.values())


@pytest.mark.parametrize("command", ["plan", "train"])
@pytest.mark.parametrize(
    "changes",
    [{"data__train_batch_size": 1e12}, {"data__train_batch_size": 2**20, "rollout__n": 2**16}],
)
def test_an_absurd_batch_is_refused_before_any_rank_starts(
    command, changes, models, job, capsys, monkeypatch
):
    monkeypatch.setattr("hybrid3d.launch.launch", lambda *_: 0)
    with pytest.raises(SystemExit, match="2"):
        main([command, *job(models("llama"), **changes)])
    assert "data.train_batch_size" in capsys.readouterr().err


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipes_model_thinks_only_if_it_has_room_to(path):
    recipe = yaml.safe_load(path.read_text())
    name, data = recipe.get("actor_rollout_ref", recipe)["model"]["path"], recipe["data"]
    thinks = any(family in name for family in ("Qwen3", "QwQ", "DeepSeek-R1", "GLM", "gpt-oss"))
    if thinks and data.get("apply_chat_template_kwargs", {}).get("enable_thinking", True):
        assert data["max_response_length"] >= 8192


def test_a_key_of_verls_is_known_whatever_its_value():
    load_config(["critic.optim.optimizer=null", f"{ROLLOUT}.agent.default_agent_loop=null"])
    assert "does not support a cosine" in refusal(["critic.optim.num_cycles=0"])


def test_no_pattern_of_verls_keys_is_hidden_by_an_earlier_row():
    for row in ROWS:
        for pattern in row.patterns.split():
            key = full(pattern).replace("*", "critic")
            assert find_row(key) is row, pattern


def test_the_tables_name_real_keys():
    for own in [*ALIASES.values(), *DERIVED_DEFAULTS]:
        assert any(f"{key}.".startswith(f"{full(own)}.") for key in KEYS), own
    for patterns, *_ in INACTIVE:
        for pattern in patterns.split():
            assert pattern.startswith(OPEN_SECTIONS) or any(matches(k, pattern) for k in KEYS), (
                pattern
            )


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
    overrides = [
        "trainer.experiment_name=1.10",
        "algorithm.adv_estimator=grpo",
        "trainer.logger=[clearml]",
    ]
    assert load_config(overrides, notices).trainer.experiment_name == "1.10"
    assert "clearml in trainer.logger" in notices[0] and "rollout.n is 1" in notices[1]


@pytest.mark.parametrize("dp", [1, 2])
def test_the_batch_arithmetic_is_stated(dp, models, job):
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
        (
            {"actor__ppo_micro_batch_size": 12, "actor__ppo_micro_batch_size_per_gpu": 1},
            "ppo_micro_batch_size_per_gpu",
        ),
        ({"data__max_response_length": 999}, "max_response_length = 1047 .* 256 positions"),
        ({"rollout__engine_kwargs__vllm__quantization": "fp8"}, "vllm.quantization"),
        ({"algorithm__adv_estimator": "gae", "critic__enable": False}, "critic.enable"),
        ({"actor__strategy": "fsdp2", "actor__fsdp_config__fsdp_size": 5}, r"=5 .* DP \(12\)"),
        ({"actor__strategy": "fsdp2", "model__fp8": True}, "fp8=true needs .*strategy=megatron"),
        ({"model__path": "/no/such"}, "model.path: there is no folder"),
    ],
)
def test_a_job_that_does_not_fit_together_is_refused_by_name(changes, message, models, job):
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
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(changes, message, models, job, tmp_path):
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
