"""What a config's dumps, the loggers and the errors get to see of its secrets."""

import json
from urllib.parse import quote_plus

import pytest

from hybrid3d import masking
from hybrid3d.config import load_config
from hybrid3d.config.dump import (
    arguments_for_loggers,
    config_for_loggers,
    dump_config,
    dump_config_with_literals,
)
from hybrid3d.config.load import read_recorded_config
from hybrid3d.errors import InputError
from hybrid3d.masking import mask

KWARGS = "+custom_reward_function.reward_kwargs"
SECRET = "9f86d081884c7d65"


@pytest.fixture(autouse=True)
def planted(monkeypatch):
    monkeypatch.setattr(masking, "_replacements", {})
    monkeypatch.setenv("JUDGE", SECRET)
    monkeypatch.setenv("AS_DICT", f"{{url: {SECRET}, tries: 3}}")


@pytest.mark.parametrize(
    "settings",
    [
        [KWARGS + ".judge=${oc.env:JUDGE}"],
        [KWARGS + ".judge=${oc.env:JUDGE," + SECRET + "}"],
        [KWARGS + ".judge=${oc.env:UNSET,${oc.env:JUDGE}}"],
        [KWARGS + r".judge='\${a} \\${oc.env:JUDGE}/${data.seed}'"],
        [KWARGS + ".judges=[{url:'${oc.env:JUDGE}'},plain]"],
        [KWARGS + ".a=${oc.env:JUDGE}", KWARGS + ".b=x${.a}"],
        [KWARGS + ".judge=${oc.decode:${oc.env:AS_DICT}}"],
        [KWARGS + ".judge=${oc.create:${oc.env:AS_DICT}}"],
        [KWARGS + ".judge=${oc.coerce:str,${oc.env:JUDGE}}"],
        [KWARGS + ".urls.a=${oc.env:JUDGE}", KWARGS + ".judges=${oc.dict.values:.urls}"],
        [KWARGS + "=${oc.decode:${oc.env:AS_DICT}}", KWARGS + ".more=1"],
        ["ray_kwargs.name=${oc.env:JUDGE}", KWARGS + ".judge=${ray_kwargs.name}"],
        ["trainer.experiment_name=${oc.env:JUDGE}", KWARGS + ".judge=${oc.env:JUDGE}"],
        ["+actor_rollout_ref.rollout.engine_kwargs.vllm.hf_token=${oc.env:JUDGE}"],
    ],
)
def test_a_value_from_the_environment_is_written_as_its_reference_and_loads_again(
    settings, tmp_path, monkeypatch
):
    config = load_config(settings)
    assert SECRET in str(config.model_dump()), "the reward itself gets the value"
    written = dump_config_with_literals(config)
    for text in written, dump_config(config), json.dumps(config_for_loggers(config)), mask(SECRET):
        assert SECRET not in text and "${oc.env:" in text
    (path := tmp_path / "config.yaml").write_text(written)
    again = load_config([str(path)])
    assert again.model_dump() == config.model_dump()
    assert SECRET not in dump_config(again)

    monkeypatch.delenv("JUDGE")
    monkeypatch.delenv("AS_DICT")
    assert read_recorded_config(path).data == config.data


def test_sizes_and_paths_from_the_environment_are_recorded_and_short_values_stay_in_text(
    monkeypatch,
):
    for name, value in {"MODEL": "/models/mine", "SIZE": "64", "MODE": "strict"}.items():
        monkeypatch.setenv(name, value)
    settings = "actor_rollout_ref.model.path=${oc.env:MODEL}", "data.seed=${oc.env:SIZE}"
    written = dump_config(load_config([*settings, KWARGS + ".mode=${oc.env:MODE}"]))
    assert "path: /models/mine" in written and "seed: 64" in written
    assert "mode: ${oc.env:MODE}" in written
    assert mask("a strict /models/mine") == "a strict /models/mine"


@pytest.mark.parametrize(
    "setting",
    [
        ".api_key={}",
        ".token={}",
        ".judgeApiKey={}",
        ".api_keys=[{}]",
        ".headers={{Authorization:'Bearer {}'}}",
        ".judges=[{{'X-Api-Key':{}}}]",
        ".url=https://me:{}@judge/v1",
        ".url='https://judge/v1?key={}&n=1'",
    ],
)
def test_a_literal_credential_is_kept_only_in_the_config_to_resume_from(setting, tmp_path):
    argument = KWARGS + setting.format(SECRET)
    config = load_config([argument])
    shown = dump_config(config), config_for_loggers(config), arguments_for_loggers([argument])
    assert SECRET not in str(shown) + mask(f"refused {SECRET}")
    (path := tmp_path / "config.yaml").write_text(dump_config_with_literals(config))
    assert load_config([str(path)]).model_dump() == config.model_dump()
    path.write_text(dump_config(config))
    assert read_recorded_config(path).data == config.data
    with pytest.raises(InputError, match="must be given a value"):
        load_config([str(path)])


def test_a_short_credential_is_hidden_and_names_of_columns_and_tokens_are_not():
    plain = {"answer_key": "solution", "eos_token": "<|endoftext|>", "max_tokens": 9}
    arguments = [f"{KWARGS}.{name}={value}" for name, value in plain.items()]
    arguments += ["data.prompt_key=Question1", f"{KWARGS}.password=abc"]
    shown = config_for_loggers(load_config(arguments))
    assert shown["reward"]["custom_reward_function"]["reward_kwargs"] == plain | {"password": "???"}
    assert shown["data"]["prompt_key"] == "Question1"
    assert arguments_for_loggers(arguments) == [*arguments[:-1], f"{KWARGS}.password=???"]


def test_a_secret_that_the_shell_has_expanded_is_written_as_its_variable(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    written = dump_config_with_literals(load_config([f"{KWARGS}.judge={SECRET}"]))
    assert "judge: ${oc.env:OPENAI_API_KEY}" in written


def test_a_secret_is_masked_when_it_is_escaped_or_only_its_key_is_quoted(monkeypatch):
    monkeypatch.setenv("JUDGE", "https://judge/v1?key=a+b/c\\d'123456")
    load_config([KWARGS + ".judge=${oc.env:JUDGE}"])
    key = "a+b/c\\d'123456"
    for quoted in key, repr(key), json.dumps(key), quote_plus(key):
        assert "123456" not in mask(f"failed on {quoted}")


def test_an_error_about_a_key_does_not_quote_its_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET * 20)
    with pytest.raises(InputError, match=r"data.seed: .*\$\{oc.env:MY_TOKEN\}") as caught:
        load_config(["data.seed=${oc.env:MY_TOKEN}"])
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "reference",
    [
        "${oc.coerce:int,${oc.env:JUDGE}}",
        "${oc.create:'a: !${oc.env:JUDGE} 1'}",
        "${data.${oc.env:JUDGE}}",
        "${data.${oc.decode:${oc.env:AS_DICT}}}",
    ],
)
def test_an_error_in_a_reference_does_not_quote_a_variables_value(reference):
    with pytest.raises(InputError, match=r"reward_kwargs\.judge: ") as caught:
        load_config([f"{KWARGS}.judge={reference}"])
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("rest", ["/hooks/{}/score", "/score?code={}&n=1"])
def test_the_key_in_a_secret_address_is_masked_where_an_error_quotes_only_the_path(
    rest, monkeypatch
):
    rest = rest.format("2c26b46b68ffc68ff99b453c")
    monkeypatch.setenv("JUDGE", f"https://judge.invalid{rest}")
    load_config(["+custom_reward_function.reward_kwargs.judge=${oc.env:JUDGE}"])
    masked = mask(f"Max retries exceeded with url: {rest}")
    assert "2c26b46b68" not in masked and "score" in masked
