"""What a judge needs: the question and the row, TRL's functions, weights, and a limit on calls."""

import json
import math
import subprocess
import sys
import textwrap
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from hybrid3d.batch.trajectory import Status
from hybrid3d.config import load_config
from hybrid3d.config.contradictions import contradictions
from hybrid3d.config.dump import dump_config
from hybrid3d.errors import InputError, StepError
from hybrid3d.masking import mask
from hybrid3d.rewards.pool import RewardPool
from hybrid3d.rewards.scoring import Scorer
from tests import ranks, tiny
from tests.chat.real import FOLDER
from tests.commands import command

TRL = FOLDER.parents[1]  # This folder has the package.
QUESTION = [{"role": "user", "content": "What is 1/3?"}]


def write(folder, code):
    (folder / "reward.py").write_text(textwrap.dedent(code))
    return folder / "reward.py"


def listed(path, **weights):
    settings = [f"reward.functions.{name}.path={path}" for name in weights]
    return settings + [f"reward.functions.{name}.weight={w}" for name, w in weights.items()]


def response(group, text, ids=(1,), status=Status.COMPLETED, owner=0, **columns):
    made = tiny.trajectory(group, [1], ids, text=text, status=status, owner=owner)
    row = {"prompt": QUESTION} | columns
    made.prompt = made.prompt._replace(messages=QUESTION, columns=row)
    return made


def score(settings, responses, world=ranks.ALONE):
    config = load_config(["reward.num_workers=1", "reward.retries=0", *settings])
    with closing(RewardPool(config, 1, world.store)) as pool:
        scorer = Scorer(config, pool, None, lambda _: None, world)
        scorer.begin([each for each in responses if each.owner == world.rank])
        scorer.finish(responses)
    return [each.reward for each in responses]


SIGNATURES = """
    def judge(prompt, solution_str, row, finish_reason, model="small"):
        return {"score": 1, "got": [prompt, solution_str, row["level"], finish_reason]}

    def old(data_source, solution_str, ground_truth, extra_info, **others):
        return {"score": 1, "got": list(others)}

    def templated(solution_str, prompt, **_):
        return {"score": 1, "got": prompt}

    def positional(a, b, c, d, finish_reason):
        return {"score": 1, "got": [b, finish_reason]}

    def batch(solution_strs, prompts, rows, finish_reason, **_):
        return [{"score": 1, "got": [prompts, rows[0]["level"], finish_reason]}]

    def misspelt(solution_str, truth=None):
        return 1
"""


@pytest.mark.parametrize(
    ("name", "setting", "expected"),
    [
        ("judge", "reward_manager.name=naive", [QUESTION, "cut", 3, "length"]),
        ("old", "reward_manager.name=naive", []),
        ("templated", "custom_reward_function.reward_kwargs.prompt=Grade", "Grade"),
        ("positional", "reward_manager.name=prime", ["cut", "length"]),
        ("batch", "reward_manager.name=batch", [[QUESTION], 3, ["length"]]),
    ],
)
def test_a_function_gets_what_its_signature_names(name, setting, expected, tmp_path):
    function = f"custom_reward_function={{path:{write(tmp_path, SIGNATURES)},name:{name}}}"
    (reward,) = score([function, setting], [response(0, "cut", status=Status.TRUNCATED, level=3)])
    assert reward.details["got"] == expected


def test_a_misspelt_parameter_with_a_default_is_refused(tmp_path):
    function = f"custom_reward_function={{path:{write(tmp_path, SIGNATURES)},name:misspelt}}"
    with pytest.raises(InputError, match="it is called with the keywords data_source"):
        score([function], [response(0, "a")])


# TRL's trainer cannot be imported without `datasets`, so its own methods are compiled alone.
IN_TRL = """
import ast, contextlib, json, logging, sys, types
import torch, trl
from trl import rewards

source = open(trl.__path__[0] + "/trainer/grpo_trainer.py").read()
nodes = list(ast.walk(ast.parse(source)))
method = next(node for node in nodes if getattr(node, "name", "") == "_calculate_rewards")
method.decorator_list = []
lines = [ast.unparse(node) for node in nodes if isinstance(node, ast.Assign)]
starts = "unscorable_mask =", "rewards = (rewards_per_func * self", "rewards[unscorable_mask] ="
summing = [next(line for line in lines if line.startswith(start)) for start in starts]

inputs, completions, ids, weights = json.load(sys.stdin)
functions = [
    rewards.accuracy_reward,
    rewards.think_format_reward,
    rewards.get_soft_overlong_punishment(8, 4),
]
nn, device, logger = torch.nn, "cpu", logging.getLogger()
gather, is_async_callable = lambda x: x, lambda f: False
profiling_context = lambda *_: contextlib.nullcontext()
self = types.SimpleNamespace(
    accelerator=types.SimpleNamespace(device=device), state=None, environments=None,
    reward_funcs=functions, reward_processing_classes=[None] * 3, reward_func_names="abc",
    _log_completion_extra=lambda *_: None, _log_metric=None, reward_weights=torch.tensor(weights),
)
exec(ast.unparse(method))
prompts = [row["prompt"] for row in inputs]
rewards_per_func = _calculate_rewards(self, inputs, prompts, completions, ids)
exec("\\n".join(summing))
print(json.dumps([rewards.tolist(), rewards_per_func.tolist()]))
"""


@pytest.mark.ranks
def test_trls_own_functions_with_weights_give_the_scores_of_trls_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TRL), prepend=":")
    texts = [
        r"<think>so</think> \boxed{\frac13}",
        r"\boxed{\frac{1}{3}}",
        r"<think>x</think>\boxed{2}",
        "",
    ]
    cases = [(g, text) for g in range(3) for text in texts]
    solutions = [r"\frac{1}{3}", "2", "no mathematics"]  # On the last, accuracy_reward gives None.
    responses = [
        response(group, text, [1] * (1 + number % 10), solution=solutions[group])
        for number, (group, text) in enumerate(cases)
    ]
    code = """
        from trl.rewards import get_soft_overlong_punishment
        overlong = get_soft_overlong_punishment(8, 4)
    """
    settings = listed("pkg://trl.rewards", acc=2.0, think_format_reward=0.25)
    settings += ["reward.functions.acc.name=accuracy_reward"]
    settings += listed(write(tmp_path, code), overlong=0.5)
    ours = score(settings, responses)

    inputs = [each.prompt.columns for each in responses]
    completions = [[{"role": "assistant", "content": each.text}] for each in responses]
    ids = [each.tokens.ids.tolist() for each in responses]
    given = json.dumps([inputs, completions, ids, [2.0, 0.25, 0.5]])
    printed = subprocess.check_output([sys.executable, "-c", IN_TRL], input=given, text=True)
    totals, parts = json.loads(printed)
    assert len(set(totals)) > 5 and math.isnan(parts[-1][0])
    assert [each.score for each in ours] == totals
    for reward, theirs in zip(ours, parts, strict=True):
        apart = [reward.details[name] for name in ("acc", "think_format_reward", "overlong")]
        assert apart == pytest.approx(theirs, nan_ok=True)
    assert ours[0].details["acc/gold_parsed"], "what it gives to log_extra is kept"


MIXED = """
    import math

    async def longest(prompts, completions, level, trainer_state, log_metric, **columns):
        log_metric("size", len(completions))
        assert trainer_state.global_step == 0 and "prompt" not in columns
        is_plain = isinstance(prompts[0], str)
        lengths = [len(each if is_plain else each[0]["content"]) for each in completions]
        return [None if level[0] is None else float(n == max(lengths)) for n in lengths]

    def verdict(solution_str):
        if solution_str == "raise":
            raise ConnectionError("503")
        return {"score": math.nan if solution_str == "nan" else 1, "acc": False, "why": "so"}
"""


def test_a_trl_function_gets_each_group_whole_and_none_where_it_does_not_apply(tmp_path):
    responses = [response(0, text, level=1) for text in ("a", "bbb", "cc")]
    responses += [response(1, text, level=1, prompt="plain text") for text in ("dd", "e")]
    responses += [response(2, "no level")]
    settings = listed(write(tmp_path, MIXED), longest=2, verdict=-0.5)
    rewards = score(settings, responses)
    assert [each.score for each in rewards] == [-0.5, 1.5, -0.5, 1.5, -0.5, -0.5]
    assert rewards[1].details == {
        **{"longest": 1, "longest/size": 3},
        **{"verdict": 1, "acc": False, "verdict/acc": False, "verdict/why": "so"},
    }
    alone = score(
        [f"custom_reward_function={{path:{tmp_path}/reward.py,name:longest}}"],
        [response(0, "a", level=1), response(1, "no level")],
    )
    assert alone[0].score == alone[0].details["acc"] == 1
    assert math.isnan(alone[1].score) and not alone[1].error


def test_the_order_in_which_functions_are_listed_changes_no_rounding(tmp_path):
    path = write(tmp_path, "a = b = c = lambda solution_str: 1")
    orders = {"a": 0.1, "b": 0.2, "c": 0.3}, {"c": 0.3, "b": 0.2, "a": 0.1}
    first, second = (score(listed(path, **each), [response(0, "")]) for each in orders)
    assert first == second and first[0].score == pytest.approx(0.6)


def test_one_functions_failure_is_the_responses(tmp_path):
    settings = listed(write(tmp_path, MIXED), longest=1, verdict=1)

    def responses():
        return [response(0, text, level=1) for text in ("raise", "nan", "fine")]

    failed, left_out, fine = score([*settings, "reward.on_error=zero"], responses())
    assert (failed.score, fine.score) == (0, 1) and math.isnan(left_out.score)
    assert "the reward function verdict failed" in failed.error
    with pytest.raises(StepError, match="503"):
        score(settings, responses())


@pytest.mark.ranks
def test_check_tries_listed_functions_on_the_rows_columns(models, job, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row("q", None, level=1)] * 4)
    overrides = job(models("llama"), data__train_files=rows, custom_reward_function__path="null")
    overrides += listed(write(tmp_path, MIXED), longest=2, verdict=0.5)
    status, output = command("check", *overrides, "--response", "an answer")
    assert status == 0 and '{"score": 2.5, "longest": 1.0, "longest/size": 4' in output, output
    assert "have no reward_model.ground_truth" not in output


def test_a_function_that_takes_a_column_that_no_row_has_is_refused(tmp_path):
    config = load_config([*listed(write(tmp_path, MIXED), longest=1), "reward.num_workers=1"])
    with closing(RewardPool(config, 1)) as pool:
        pool.check_columns({"prompt", "level"})
        with pytest.raises(
            InputError, match=r"longest takes 'level'.*the rows have levels, prompt"
        ):
            pool.check_columns({"prompt", "levels"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["reward.functions.acuracy.weight=2"], "reward.functions.acuracy.path"),
        (["reward.functions.a={path:a.py,wieght:2}"], "reward.functions.a.wieght"),
        (listed("a.py", a=0), "all weights are 0"),
        (listed("a.py", score=1), "choose another"),
        ([*listed("a.py", a=1), "custom_reward_function.path=b.py"], "not both"),
    ],
)
def test_a_list_of_functions_that_cannot_be_meant_is_refused(settings, message):
    try:
        problems = contradictions(load_config(settings))
    except InputError as error:
        problems = [str(error)]
    assert message in "".join(problems)


def test_a_listed_functions_arguments_from_the_environment_are_secret_and_its_path_is_not(
    monkeypatch,
):
    monkeypatch.setenv("REWARDS", "/srv/listed-rewards")
    monkeypatch.setenv("JUDGE", "http://listed-judge.invalid/v1")
    settings = ["reward.functions.a.path=${oc.env:REWARDS}/a.py"]
    settings += ["reward.functions.a.reward_kwargs={url:${oc.env:JUDGE},api_key:sk-listed-1234}"]
    dumped = yaml.safe_load(dump_config(load_config(settings)))["reward"]["functions"]["a"]
    assert dumped["path"] == mask("/srv/listed-rewards/a.py") == "/srv/listed-rewards/a.py"
    assert dumped["reward_kwargs"] == {"url": "${oc.env:JUDGE}", "api_key": "???"}


class Judge(BaseHTTPRequestHandler):
    """Holds each call until `limit` are under way, and a moment longer to let others show up."""

    def do_GET(self):
        server = self.server
        with server.changed:
            server.open += 1
            server.most = max(server.most, server.open)
            server.changed.notify_all()
            server.changed.wait_for(lambda: server.most >= server.limit, 60)
            server.changed.wait_for(lambda: server.most > server.limit, 0.05)
            server.open -= 1
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


ASKING = """
    import asyncio, urllib.request

    async def ask(url):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        await asyncio.to_thread(opener.open, url)

    async def one(solution_str, url):
        await ask(url)
        return len(solution_str)

    async def group(completions, completion_ids, url):
        await ask(url)
        return [sum(map(len, completion_ids))] * len(completions)
"""


def score_on_ranks(world, settings):
    responses = [response(n // 4, "x" * n, [1] * n, owner=n % 3) for n in range(24)]
    for each in responses:
        if each.owner != world.rank:
            each.drop_tokens()
    return [each.score for each in score(settings, responses, world)]


@pytest.mark.ranks
def test_the_limit_on_calls_holds_over_all_ranks_and_functions(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        vars(server).update(open=0, most=0, limit=2, changed=threading.Condition())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = [*listed(write(tmp_path, ASKING), one=1, group=100), "reward.max_concurrent=2"]
        settings += [
            f"reward.functions.{name}.reward_kwargs.url={url}" for name in ("one", "group")
        ]
        found = ranks.run(3, score_on_ranks, settings)
        server.shutdown()
    assert server.most == 2
    assert found == [[n + 100 * (16 * (n // 4) + 6) for n in range(24)]] * 3
