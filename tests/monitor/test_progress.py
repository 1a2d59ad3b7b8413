"""Progress on a terminal and in a log. Slow work here waits for its line, and never for a time."""

import fcntl
import json
import os
import pty
import re
import struct
import sys
import termios
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import pytest
from rich.cells import cell_len

from hybrid3d import display, masking, progress, screen, terminal
from hybrid3d.config.schema import MultiTurn
from hybrid3d.models import hub
from hybrid3d.monitor.console import tool_figures
from hybrid3d.parallel_state.watchdog import Watchdog
from hybrid3d.relay import Relay
from tests import forked_launcher, ranks, tiny
from tests.commands import command

FAST_S = 0.02

# A user's code reads the job's log at the path in PROGRESS_LOG.
WAIT = """
import os, pathlib, re, time

def wait_for(pattern):
    for _ in range(3000):
        if re.search(pattern, pathlib.Path(os.environ["PROGRESS_LOG"]).read_text()):
            return
        time.sleep(0.02)
    os._exit(9)
"""
SLOW_REWARD = f"""{WAIT}
wait_for("progress: starting > importing the reward function")

def compute_score(data_source, solution_str, ground_truth, extra_info):
    wait_for(r"progress: .*scoring, 0/[1-9]\\d* calls")
    return len(solution_str) % 2
"""
SLOW_TOOL = f"""{WAIT}
from hybrid3d.agents import function_tool

@function_tool
def note(text: str, seconds: float):
    '''Keep a note.

    Args:
        text: What to keep.
        seconds: It is not used.
    '''
    wait_for(r"progress: generating, .* \\d+ waiting for tools")
    return "noted"
"""


def until(happened):
    for _ in range(3000):
        if happened():
            return
        time.sleep(FAST_S)
    raise AssertionError("it never happened")


def wait_for_a_new_line(*_):
    """Wait for two lines, since the first may have been made before this call."""
    with open(os.environ["PROGRESS_LOG"]) as log:
        log.seek(0, os.SEEK_END)
        seen = []
        until(lambda: seen.append(log.read()) or "".join(seen).count("progress: ") >= 2)


def slow_everywhere(rank=0):
    """Shorten the interval, and hold each kind of work until the log has described it."""
    from hybrid3d.chat.format import ChatFormat
    from hybrid3d.checkpoint import export, format
    from hybrid3d.rollout.vllm import engine
    from hybrid3d.rollout.vllm.engine import Engine
    from hybrid3d.training.engine import MegatronEngine, TrainableEngine
    from hybrid3d.training.layers.heads import LogProbHead

    display.INTERVAL_S = FAST_S
    os.environ["PROGRESS_LOG"] = os.readlink("/proc/self/fd/2")
    for owner, name in [
        (ChatFormat, "prompt"),
        (MegatronEngine, "_read_constants"),
        (engine, "start_engine"),
        (Engine, "step"),
        (LogProbHead, "forward"),
        (TrainableEngine, "step"),
        (format, "write_pieces"),
        (export, "write_tensors"),
    ]:
        if rank == 0:
            ranks.before(owner, name, wait_for_a_new_line)


def assert_lines(output, *patterns):
    for pattern in patterns:
        assert re.search(f"^{pattern}", output, re.MULTILINE), f"{pattern} is not in:\n{output}"
    assert "\x1b" not in output


@pytest.mark.ranks
def test_a_log_shows_each_phase_of_training_on_two_ranks_and_of_export(models, job, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_REWARD)
    overrides = job(
        models("qwen3"),
        custom_reward_function__path=tmp_path / "slow.py",
        data__train_max_samples=8,
        data__val_files=tmp_path / "prompts.jsonl",
        data__val_max_samples=2,
        data__max_response_length=4,
        actor__ppo_mini_batch_size=2,
        actor__use_kl_loss=True,
        rollout__decode_steps=1,
        trainer="{n_gpus_per_node:2,test_freq:2,save_freq:2,val_before_train:false}",
    )
    ended = forked_launcher.hybrid3d("train", *overrides, fault=slow_everywhere)
    assert ended.status == 0, ended.output
    assert_lines(
        ended.output,
        r"progress: starting > importing the reward function, for \d+ s$",
        r"progress: starting > tokenizing, 0/8 rows",
        r"progress: starting > loading the ref",
        r"progress: starting > compiling and warming up the actor",
        r"progress: starting > starting vLLM",
        r"progress: generating, \d/8 responses on 1 of 2 replicas, [1-9][\d,]* tokens/s",
        r"progress: running the reference, 0/\d+ micro-batches",
        r"progress: scoring, 0/8 calls on 1 of 2 ranks",
        r"progress: updating the actor, 1/2 mini-batches, .*; 1/2 steps done, .* left$",
        r"progress: saving",
        r"progress: validating > generating",
        r"step 1/2  reward .* s left$",
        r"step 2/2  reward (?!.*(left|tool))",
    )
    status, output = command("export", tmp_path / "run", tmp_path / "out", prepare=slow_everywhere)
    assert status == 0, output
    assert_lines(output, r"progress: exporting, (\d+)/\1 tensors")


@pytest.mark.ranks
def test_a_log_shows_a_slow_tool_and_the_step_counts_its_calls(models, job, tmp_path):
    (tmp_path / "tool.py").write_text(SLOW_TOOL)
    overrides = job(
        models("qwen3", max_position_embeddings=512),
        data__max_prompt_length=400,
        data__max_response_length=40,
        data__train_batch_size=2,
        rollout__multi_turn__function_tool_path=tmp_path / "tool.py",
        rollout__agent__agent_loop_config_path=ranks.ROOT / "tests/agents/user/loops.yaml",
        rollout__agent__default_agent_loop="eager",
        steps=1,
    )
    status, output = command("train", *overrides, prepare=slow_everywhere)
    assert status == 0, output
    assert_lines(
        output,
        r"progress: generating, \d/8 responses, .* [1-8] waiting for tools",
        r"step 1/1 .*  tool calls [1-9]\d*  failed 0  in tools [\d.]+ s/episode",
    )


@pytest.mark.ranks
@pytest.mark.parametrize("logger", ["console", "file"])
def test_sft_shows_progress_only_if_it_logs_to_the_console(logger, models, tmp_path):
    overrides = [*tiny.sft_overrides(models("qwen3"), tmp_path, 4), f"trainer.logger={logger}"]
    prepare = slow_everywhere if logger == "console" else only_a_short_interval
    status, output = command("sft", *overrides, prepare=prepare)
    assert status == 0, output
    assert ("progress: updating the actor, 0/1 mini-batches" in output) == (logger == "console")
    assert ("progress: " in output) == (logger == "console")


def only_a_short_interval():
    display.INTERVAL_S = FAST_S


def with_stdout_in(path):
    slow_everywhere()
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), 1)


@pytest.mark.ranks
def test_eval_shows_progress_and_its_stdout_is_only_json(models, job, tmp_path):
    overrides = job(models("qwen3"), data__val_files=tmp_path / "prompts.jsonl")
    overrides.append("data.val_max_samples=2")
    prepare = partial(with_stdout_in, tmp_path / "stdout")
    status, output = command("eval", "--json", *overrides, prepare=prepare)
    assert status == 0, output
    assert_lines(output, r"progress: validating > generating, 0/2 responses")
    assert "val-core/tiny/acc/mean@1" in json.loads((tmp_path / "stdout").read_text())


def own_loop(overrides, rank):
    from hybrid3d import Session

    slow_everywhere()
    with Session(*overrides) as session:
        batch = session.generate()
        session.score(batch)
        session.update(batch, lambda tokens: -tokens.log_probs)
        session.generate()
    sys.exit(0)


@pytest.mark.ranks
def test_a_program_over_a_session_gets_the_same_progress(models, job):
    overrides = job(models("qwen3"), data__train_max_samples=8)
    output = ranks.Launched(1, [], partial(own_loop, overrides)).succeeds()
    assert_lines(
        output, "progress: updating the actor", r"progress: generating, .*; 1/2 steps done"
    )


@pytest.fixture
def fast(monkeypatch):
    monkeypatch.setattr(display, "INTERVAL_S", FAST_S)
    monkeypatch.setattr(progress, "steps", progress.Steps())
    yield
    display.stop()


class Terminal:
    """Interprets what is written to a pseudo-terminal, and fails on a control it does not know."""

    TOKEN = re.compile(r"\x1b\[[\d;]*[mAJ]|\x1b[D78]|\x1b.*|.", re.DOTALL)

    def __init__(self, descriptor, columns):
        self.descriptor = descriptor
        self._columns = columns
        self.written = b""

    def lines(self):
        """Return the lines that a user would see."""
        with suppress(BlockingIOError):
            while True:
                self.written += os.read(self.descriptor, 2**16)
        rows = [""] * 100
        row = column = 0
        for token in self.TOKEN.findall(self.written.decode(errors="ignore")):
            if token in ("\n", "\x1bD"):
                row += 1
            elif token == "\r":
                column = 0
            elif token == "\x1b7":
                saved = row, column
            elif token == "\x1b8":
                row, column = saved
            elif token == "\x1b[J":
                rows[row:] = [rows[row][:column]] + [""] * 99
            elif re.fullmatch(r"\x1b\[\d+A", token):
                row -= int(token[2:-1])
            elif not re.fullmatch(r"\x1b\[[\d;]*m", token):
                assert len(token) == 1, f"{token!r} is not known"
                rows[row] = rows[row][:column].ljust(column) + token + rows[row][column + 1 :]
                column += 1
                assert cell_len(rows[row]) < self._columns, "the line would wrap"
        return [each.rstrip() for each in rows if each.strip()]

    def shows(self, text):
        until(lambda: any(text in line for line in self.lines()))


@contextmanager
def on_a_terminal(columns=100, kind="xterm"):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    with pytest.MonkeyPatch.context() as patch, open(theirs, "w", 1, "utf-8") as stream:
        patch.setenv("TERM", kind)
        for name in "stdout", "stderr", "__stdout__":
            patch.setattr(sys, name, stream)
        try:
            yield Terminal(ours, columns)
        finally:
            display.stop()
    with suppress(OSError):
        os.close(ours)


def test_output_goes_above_the_bars_and_an_error_leaves_none(fast):
    with on_a_terminal() as tty:
        with pytest.raises(KeyboardInterrupt), display.showing("a title that is longer"):
            progress.steps.plan(3, 40)
            tty.shows("3/40 steps done")
            print("half", end="", flush=True)
            tty.shows("a title that is longer")
            print(" a line\nand two\nmore")
            assert tty.lines()[:3] == ["half a line", "and two", "more"]
            tty.shows("3/40 steps done")
            with Relay(to_stderr=False) as relay:
                relay.pipe.write("a\nworker's\nlines\n")
            relay.wait()
            tty.shows("3/40 steps done")
            terminal.print_error("an\nerror")
            tty.shows("3/40 steps done")
            raise KeyboardInterrupt
        printed = ["half a line", "and two", "more", "a", "worker's", "lines", "an", "error"]
        until(lambda: tty.lines() == printed)


@pytest.mark.parametrize("columns", [3, 30, 90])
def test_no_line_is_wider_than_the_terminal(columns, fast):
    with on_a_terminal(columns) as tty, display.showing("ab 日本語" * 30):
        tty.shows("ab")
        assert len(tty.lines()) == 1


@pytest.mark.parametrize("kind", ["xterm", "dumb"])
def test_a_title_is_masked_and_is_neither_markup_nor_controls(kind, fast, monkeypatch):
    monkeypatch.setattr(masking, "_replacements", {})
    masking.add_secret("hunter2-hunter2")
    with on_a_terminal(kind=kind) as tty, display.showing("[/b] :cat: \x1b[2J\nhunter2-hunter2"):
        tty.shows(r"[/b] :cat: \x1b[2J ???, for ")
        assert (b"\x1b" in tty.written) == (kind == "xterm")


def test_a_terminal_that_closes_does_no_harm(fast, monkeypatch):
    failures, drawn = [], []
    monkeypatch.setattr(threading, "excepthook", failures.append)
    with on_a_terminal() as tty, display.showing("working"), progress.phase() as shown:
        tty.shows("working")
        os.close(tty.descriptor)
        screen.draw(["nobody reads this"])
        shown.details = lambda: drawn.append(1) or []
        until(lambda: len(drawn) > 2 or failures)
        print("nor this")
    assert not failures


def test_nothing_is_shown_between_phases_or_soon_after_another_line(fast, monkeypatch, capsys):
    looks = []
    phases = progress.open_phases
    monkeypatch.setattr(progress, "open_phases", lambda: looks.append(1) or phases())
    display.start()
    until(lambda: len(looks) > 3)
    monkeypatch.setattr(display, "INTERVAL_S", 1000)
    monkeypatch.setattr(display, "FRAME_S", FAST_S)
    display.postpone_line()
    with progress.phase("gen"):
        looks.clear()
        until(lambda: len(looks) > 3)
    assert capsys.readouterr().out == ""


def test_a_progress_line_is_no_sign_of_life(fast, capsys):
    from torch.distributed import HashStore

    faults = []
    stuck = threading.Event()
    watchdog = Watchdog()
    display.start()
    with watchdog.watching_activity("save_checkpoint"):
        until(lambda: "progress: saving" in capsys.readouterr().out)
        watchdog.start(0.5, HashStore(), 0, 1, lambda fault: faults.append(fault) or stuck.set())
        stuck.wait(60)
    watchdog.stop()
    assert "made no progress" in faults[0]
    assert "progress: saving" in capsys.readouterr().out


def test_a_download_counts_its_megabytes(monkeypatch):
    seen = []

    def fetch(name, tqdm_class):
        """Use the bars as the Hub's client does: for bytes received, bytes written and files."""
        received, written = (tqdm_class(total=0, unit="B") for _ in range(2))
        received.total = written.total = 9 * 10**6
        received.update(4 * 10**6)
        written.update(3 * 10**6)
        tqdm_class(total=5).update(1)
        seen.append(display.describe(progress.open_phases())[0].text)
        return "."

    monkeypatch.setattr("huggingface_hub.snapshot_download", fetch)
    hub.download("a/tiny")
    assert seen[0].startswith("downloading a/tiny, 4/9 MB")


def test_calls_are_counted_in_the_order_that_they_end():
    calls = [Future() for _ in range(3)]
    calls[2].set_result(1)
    with progress.phase("reward"), progress.awaiting(calls, "calls"):
        calls[1].set_exception(ValueError())
        assert display.describe(progress.open_phases())[0].text.startswith("scoring, 2/3 calls")


def test_the_time_left_forgets_the_first_step(monkeypatch):
    clock = iter([0, 600, 630, 680])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    steps = progress.Steps()
    steps.plan(90, 100)
    assert steps.time_left() == []
    steps.start_clock()
    found = []
    for _ in range(3):
        steps.finish_one()
        found += steps.time_left()
    assert found == ["1 h 30 min left", "4 min 0 s left", "4 min 40 s left"]


def test_a_step_shows_that_no_tool_was_called_only_if_there_are_tools():
    failures = "broken_calls", "unknown_tools", "tool_errors", "tool_timeouts", "tool_crashes"
    metrics = {f"agent/{name}": 0 for name in ["tool_calls", *failures]}
    metrics["timing_s/agent_loop/tool_calls/mean"] = 0
    assert tool_figures(metrics, MultiTurn()) == []
    tools = MultiTurn(function_tool_path="tools.py")
    assert tool_figures(metrics, tools)[:2] == ["tool calls 0", "failed 0"]
    metrics |= {"agent/tool_calls": 9, "agent/tool_errors": 2, "agent/tool_timeouts": 1}
    assert tool_figures(metrics, tools)[:2] == ["tool calls 9", "failed 3"]
