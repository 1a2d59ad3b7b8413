"""Tools and real MCP servers: restarts, kinds of replies, secrets, edits and a closed stdout."""

import asyncio
import json
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from mcp.client.stdio import get_default_environment

from hybrid3d.agents.parsers import FunctionCall
from hybrid3d.agents.replies import warn_once
from hybrid3d.agents.toolbox import Toolbox
from hybrid3d.agents.tools import AgentData
from hybrid3d.config.schema import MultiTurn
from hybrid3d.errors import InputError, RunError
from tests import ROOT
from tests.rewards.pools import is_running

SERVER = ROOT / "tests/agents/user/mcp_files_server.py"


@asynccontextmanager
async def tools(**settings):
    """Yield a function that calls a tool."""
    toolbox = Toolbox(MultiTurn(tool_timeout=60, **settings))

    async def call(name, **arguments):
        made = FunctionCall(name=name, arguments=json.dumps(arguments))
        return await toolbox.call(made, toolbox.schemas, AgentData("id", [], {}))

    try:
        await toolbox.load()
        yield call
    finally:
        toolbox.close()


def mcp_tools(folder, **entry):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"files": entry}}))
    return tools(mcp_config_path=str(folder / "mcp.json"))


@pytest.mark.parametrize("kind", ["404", "400", "sse", "stateless"])
def test_no_call_fails_after_a_server_has_restarted_and_forgotten_the_session(kind, tmp_path):
    listener = socket.create_server(("127.0.0.1", 0))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    entry = {"type": "sse", "url": f"{address}/sse"} if kind == "sse" else {"url": f"{address}/mcp"}
    servers = []

    def start():
        command = [sys.executable, SERVER, kind, str(listener.fileno())]
        servers.append(subprocess.Popen(command, pass_fds=[listener.fileno()]))

    async def calls_after_a_restart():
        start()
        async with mcp_tools(tmp_path, **entry) as call:
            assert (await call("read", parts=["text"])).text == "Found:"
            servers[0].kill()
            await asyncio.to_thread(servers[0].wait)
            start()
            await asyncio.sleep(0.1)  # The client reads the end of its connections.
            return await asyncio.gather(*(call("read", parts=["text"]) for _ in range(8)))

    try:
        replies = asyncio.run(calls_after_a_restart())
    finally:
        for server in servers:
            server.kill()
            server.wait()
        listener.close()
    assert [(each.text, each.events) for each in replies] == [("Found:", ())] * 8


def test_the_model_gets_the_text_of_files_blobs_links_and_mixed_parts(tmp_path):
    expected = {
        ("file",): "a file",
        ("blob", "latin"): "blöb\nblöb",
        ("link",): "[notes](notes://today)\nlinked text",
        ("dead link",): "[gone](notes://gone) Old notes.",
        ("link",) * 9: "\n".join(["[notes](notes://today)"] * 9),
        ("text", "image", "file"): "Found:\n[image: left out, because it is not text]\na file",
        ("text", "binary"): "Found:\n[file:///b: left out, because it is not text]",
    }

    async def read_all():
        async with mcp_tools(tmp_path, command=sys.executable, args=[str(SERVER)]) as call:
            for parts, text in expected.items():
                reply = await call("read", parts=parts)
                assert (reply.text, reply.events) == (text, ())
            assert (await call("read", parts=["image"])).events == ("tool_errors",)

    asyncio.run(read_all())


def test_a_server_gets_only_safe_variables_and_its_own_and_leaves_no_child(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("NOT_FOR_SERVERS", "1")
    monkeypatch.setenv("FOR_THIS_SERVER", "given-4f1c9a")
    env = {"GIVEN": "${oc.env:FOR_THIS_SERVER}", "API_KEY": "literal-77e0b2", "SHELLS": "${HOME}"}

    async def use_the_server():
        async with mcp_tools(tmp_path, command=sys.executable, args=[str(SERVER)], env=env) as call:
            return (await call("environment")).text, (await call("start_children")).text

    environment, pids = asyncio.run(use_the_server())
    seen = json.loads(environment)
    seen.pop("LC_CTYPE", None)  # The server's Python sets this itself.
    assert seen == get_default_environment() | env | {"API_KEY": "???"}
    assert "starting with ${oc.env:FOR_THIS_SERVER}" in capfd.readouterr().err
    assert len(pids.split()) == 3 and not any(is_running(int(pid)) for pid in pids.split())


def test_a_server_whose_code_was_edited_is_not_started_again(tmp_path):
    shutil.copy(SERVER, tmp_path / "files.py")
    (tmp_path / "main.py").write_text("import files")

    async def edit_and_crash():
        entry = {"command": sys.executable, "args": ["main.py"], "cwd": str(tmp_path)}
        async with mcp_tools(tmp_path, **entry) as call:
            (tmp_path / "files.py").write_text(SERVER.read_text().replace("Found", "Lost"))
            assert (await call("die")).events == ("tool_crashes",)
            await call("read", parts=["text"])

    with pytest.raises(RunError, match=r"files\.py has changed since the run began"):
        asyncio.run(edit_and_crash())


def test_a_variable_that_is_not_set_is_named_with_its_file(tmp_path):
    async def load():
        async with mcp_tools(tmp_path, command="true", env={"A": "${oc.env:NO_SUCH_VARIABLE}"}):
            pass

    with pytest.raises(InputError, match=r"mcp\.json: files: .* NO_SUCH_VARIABLE is not set"):
        asyncio.run(load())


TOOL = """
import importlib, os, subprocess
from hybrid3d.agents.tools import BaseTool

class Tool(BaseTool):
    async def execute(self, instance_id, parameters, **_):
        how = parameters["how"]
        if how == "raise":
            raise ValueError(f"refused: {self.config['url']} {os.environ['SEARCH_TOKEN']}")
        if how == "quote":
            return "x" * 85 + self.config["headers"]["Authorization"].split()[1]
        if how == "check":
            return self.config["url"] == os.environ["SEARCH"] + "/v1"
        if how == "print":
            print("from the tool")
            subprocess.run(["echo", "from its child"], check=True)
            return "printed"
        if how == "import":
            import late_helper
            return late_helper.VERSION
        return importlib.import_module(how).VERSION
"""
TOOL_LIST = """
tools:
  - class_name: own_tool.Tool
    config:
      url: ${oc.env:SEARCH}/v1
      headers: {Authorization: Bearer literal-5d41402abc4b2a76}
    tool_schema: {type: function, function: {name: tool}}
"""


@pytest.fixture
def tool_list(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH", "search-8c6976e5")
    monkeypatch.setenv("SEARCH_TOKEN", "ambient-b5410415")
    (tmp_path / "own_tool.py").write_text(TOOL)
    (tmp_path / "tools.yaml").write_text(TOOL_LIST)
    return str(tmp_path / "tools.yaml")


def test_a_secret_in_a_tools_exception_or_reply_is_masked_before_it_is_cut(tool_list):
    async def replies():
        limits = {"max_tool_response_length": 100, "tool_response_truncate_side": "right"}
        async with tools(tool_config_path=tool_list, **limits) as call:
            return [(await call("tool", how=how)).text for how in ("check", "raise", "quote")]

    checked, raised, quoted = asyncio.run(replies())
    assert checked == "True", "the tool itself gets the value"
    assert raised.endswith("refused: ${oc.env:SEARCH}/v1 ${oc.env:SEARCH_TOKEN}")
    assert quoted == "x" * 85 + "???"


def test_a_tool_imports_its_modules_as_they_were_at_the_start_or_stops(tool_list, tmp_path):
    def write_modules(version):
        for name in "late_helper", "plugin":
            (tmp_path / f"{name}.py").write_text(f"VERSION = {version}")

    async def edit_and_call():
        write_modules(1)
        async with tools(tool_config_path=tool_list) as call:
            write_modules(22)
            assert (await call("tool", how="import")).text == "1"
            await call("tool", how="plugin")

    with pytest.raises(RunError, match=r"plugin\.py has changed since the run began"):
        asyncio.run(edit_and_call())


@pytest.mark.parametrize("has_own", [True, False])
def test_a_tools_own_calc_reward_is_reported_as_never_called(has_own, tool_list, tmp_path, caplog):
    if has_own:
        (tmp_path / "own_tool.py").write_text(TOOL + "    async def calc_reward(self, _): return 1")
    warn_once.cache_clear()

    async def reward():
        async with tools(tool_config_path=tool_list) as call:
            return (await call("tool", how="check")).reward

    assert asyncio.run(reward()) == 0
    assert ("the tool tool has a calc_reward method" in caplog.text) == has_own


PRINTS = """
import asyncio, sys
from hybrid3d.agents.parsers import FunctionCall
from hybrid3d.agents.toolbox import Toolbox
from hybrid3d.agents.tools import AgentData
from hybrid3d.config.schema import MultiTurn
from hybrid3d.monitor.console import send_logs_to_console

async def main():
    send_logs_to_console(0)
    await (toolbox := Toolbox(MultiTurn(tool_config_path=sys.argv[1]))).load()
    call = FunctionCall(name="tool", arguments='{"how": "print"}')
    reply = await toolbox.call(call, ["tool"], AgentData("id", [], {}))
    print("from an agent in the rank's own process", flush=True)
    toolbox.close()
    print("the reply:", reply.text, file=sys.stderr)

asyncio.run(main())
"""


@pytest.mark.parametrize("redirection", ["| true", ">&-", ">/dev/full"])
def test_a_tool_and_an_agent_can_print_when_stdout_cannot_be_written(redirection, tool_list):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-c", PRINTS, tool_list]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "the reply: printed\n")
