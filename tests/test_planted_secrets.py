"""No command leaves a planted secret in a file, in a logger's store or on the console."""

import os
import stat
import subprocess
import sys

import pytest

from hybrid3d.cli import main
from tests import tiny
from tests.commands import command

pytestmark = pytest.mark.ranks

# One is given to the reward by reference, one to a tool, and the reward reads the third itself.
SECRETS = {
    "JUDGE": "2c26b46b68ffc68ff99b453c",
    "SEARCH": "fcde2b2edba56bf408601fb7",
    "OPENAI_API_KEY": "baa5a0964d3320fbc0c6a922",
}
LITERAL = "7d865e959b2466918c9863af"
KWARGS = "+custom_reward_function.reward_kwargs"
TEMPLATE = (
    "{% for m in messages %}<bos>{{ m.role }}:{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<bos>assistant:{% endif %}"
)
LOGGERS = "[console,tensorboard,wandb,mlflow,swanlab]"

REWARD = """
import os, sys

def compute_score(solution_str, judge, api_key, **_):
    assert judge == os.environ["JUDGE"]
    known = f"{judge} {api_key} {os.environ['OPENAI_API_KEY']}"
    print("asking", known)
    print("asking", known, file=sys.stderr)
    if os.environ.get("FAIL") == "raise":
        raise PermissionError(f"401 for {known}")
    if os.environ.get("FAIL") == "return":
        return known
    return {"score": len(solution_str), "note": known, known: 1}
"""
AGENT_CODE = """
import os
from hybrid3d.agents.loops import AgentLoopBase, AgentLoopOutput
from hybrid3d.agents.tools import BaseTool

class Search(BaseTool):
    async def execute(self, instance_id, parameters, **_):
        raise PermissionError(f"401 for {self.config['url']}")

class Loop(AgentLoopBase):
    async def run(self, sampling_params, **row):
        print("the agent has", os.environ["JUDGE"])
        raise PermissionError(f"401 for {os.environ['SEARCH']}")
"""
TOOL_LIST = """
tools:
  - class_name: planted.Search
    config: {url: "${oc.env:SEARCH}"}
    tool_schema: {type: function, function: {name: search}}
"""


@pytest.fixture
def env(tmp_path):
    homes = "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "SWANLAB_ROOT"
    offline = {"WANDB_MODE": "offline", "SWANLAB_MODE": "offline"}
    quiet = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    return SECRETS | offline | quiet | dict.fromkeys(homes, str(tmp_path))


def leaks(folder, console):
    """Return each place that has a secret, or the start or the end of one."""
    places = {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    places["the console"] = console.encode()
    return {
        os.path.basename(place): name
        for place, content in places.items()
        for name, secret in (SECRETS | {"literal": LITERAL}).items()
        if secret[:10].encode() in content or secret[-10:].encode() in content
    }


def crash_with_the_secret():
    from hybrid3d.ppo.trainer import Trainer

    Trainer.step = lambda self: int(os.environ["JUDGE"])


def test_train_its_failures_a_resume_eval_check_and_report(models, job, tmp_path, env, capsys):
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "planted.py").write_text(AGENT_CODE)
    (tmp_path / "tools.yaml").write_text(TOOL_LIST)
    (tmp_path / "loops.yaml").write_text("[{name: own, _target_: planted.Loop}]")
    rows = [tiny.row("a"), tiny.row("b", agent_name="own")]
    overrides = job(
        models("llama", max_position_embeddings=1024),
        custom_reward_function__path=tmp_path / "reward.py",
        data__val_files=tiny.write_rows(tmp_path / "held-out.jsonl", rows),
        data__max_prompt_length=400,
        rollout__multi_turn__tool_config_path=tmp_path / "tools.yaml",
        rollout__agent__agent_loop_config_path=tmp_path / "loops.yaml",
        trainer__validation_data_dir=tmp_path / "answers",
        trainer="{save_freq:1,test_freq:1,log_val_generations:2}",
        trainer__logger=LOGGERS,
        reward__retries=0,
        steps=1,
    )
    overrides += [KWARGS + ".judge=${oc.env:JUDGE}", f"{KWARGS}.api_key={LITERAL}"]
    run, said = tmp_path / "run", []

    def expect(status, text, *arguments, **more):
        found, output = command(*arguments, **env, **more)
        assert found == status and text in output, output
        said.append(output)

    expect(0, "asking ${oc.env:JUDGE} ??? ${oc.env:OPENAI_API_KEY}", "train", *overrides)
    assert "the agent has ${oc.env:JUDGE}" in said[0]
    again = run / "config.yaml", "trainer.total_training_steps=2", "trainer.logger=console"
    expect(1, "401 for ${oc.env:JUDGE}", "train", *again, FAIL="raise")
    expect(1, "Traceback", "train", *again, prepare=crash_with_the_secret)
    expect(0, "resumed from", "train", *again)
    expect(1, "must return a number", "eval", *again, "--checkpoint", run, FAIL="return")
    tools = "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent"
    expect(0, "401 for ${oc.env:SEARCH}", "check", *again, tools)
    expect(2, "401 for ${oc.env:JUDGE}", "check", *again, FAIL="raise")
    assert main(["report", str(run)]) == 0, "it needs none of the variables"

    assert leaks(tmp_path, "".join([*said, *capsys.readouterr()])) == {"config.yaml": "literal"}
    assert stat.S_IMODE((run / "config.yaml").stat().st_mode) == 0o600
    for store in "wandb/*/*.wandb", "mlflow/**/config.json", "swanlab/*/files/config.yaml":
        assert any(b"${oc.env:JUDGE}" in path.read_bytes() for path in run.glob(store)), store


def test_sft_does_not_give_its_command_line_to_the_loggers(models, tmp_path, env):
    """This one starts from a real command line, which SwanLab reads from /proc."""
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": messages}] * 2)
    arguments = [
        f"model.path={models('llama')}",
        f"model.custom_chat_template={TEMPLATE}",
        f"data.train_files={rows}",
        "data={train_batch_size:2,max_length:64}",
        f"trainer={{total_epochs:1,logger:{LOGGERS},default_local_dir:{tmp_path}/run}}",
        KWARGS + ".judge=${oc.env:JUDGE}",
        f"{KWARGS}.api_key={LITERAL}",
    ]
    program = [sys.executable, "-m", "hybrid3d", "sft", *arguments]
    done = subprocess.run(program, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert leaks(tmp_path, done.stdout + done.stderr) == {}
    assert any(tmp_path.rglob("*.wandb")) and any(tmp_path.rglob("*.swanlab"))
