"""The `hybrid3d` command. Each subcommand imports what it needs, so that --help is quick."""

import argparse
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from hybrid3d import __version__, display
from hybrid3d.errors import InputError, exit_on_error
from hybrid3d.parallel_state.cluster import CARDS
from hybrid3d.parallel_state.environment import note_start
from hybrid3d.terminal import printable

SETTINGS = "[CONFIG.yaml] [key=value ...]"
MOST = 2**20
MOST_GPU_GIB = 4096
TEMPLATES = Path(__file__).parent / "templates"
SUPERVISED = {
    "sft": "fine-tune a model on conversations",
    "dpo": "fine-tune a model on preference pairs",
    "rm": "train a reward model on preference pairs",
}


def _train(options: argparse.Namespace) -> int:
    from hybrid3d import main_ppo, main_sft
    from hybrid3d.config import load_config
    from hybrid3d.config.programs import PROGRAMS
    from hybrid3d.launch import RANK_PROGRAMS, launch, local_ranks
    from hybrid3d.parallel_state.environment import Place, under_launcher
    from hybrid3d.startup.rank import plan_job

    command = options.command
    if under_launcher():
        if command == "train":
            main_ppo.main(options.settings)
        main_sft.main(options.settings, command)
    config = load_config(options.settings, program=PROGRAMS[command])
    wanted = "console" in config.trainer.logger
    with display.showing("planning the job", wanted, to_stderr=False):
        ranks = local_ranks(config.trainer)
        plan_job(config, Place(0, ranks, 0, ranks), [])  # refuse a bad config before a rank starts
    module, *arguments = RANK_PROGRAMS[command]
    return launch(module, [*arguments, *options.settings], ranks)


def _eval(options: argparse.Namespace) -> int:
    from hybrid3d.runs.folder import latest_in
    from hybrid3d.runs.reading import reading_one_of

    if not options.checkpoint:
        return _evaluate(options, None)
    with reading_one_of(options.checkpoint.expanduser(), latest_in) as folder:
        return _evaluate(options, folder)


def _evaluate(options: argparse.Namespace, folder: Path | None) -> int:
    from hybrid3d.commands import evaluate
    from hybrid3d.launch import launch, local_ranks
    from hybrid3d.parallel_state.environment import Place, under_launcher

    checkpoint = evaluate.find_checkpoint(folder) if folder else None
    if under_launcher():
        evaluate.main(options.settings, checkpoint, options.json)
    config = evaluate.load(options.settings, checkpoint, [])
    with display.showing("planning the job"):
        ranks = local_ranks(config.trainer)
        evaluate.plan(config, Place(0, ranks, 0, ranks), [])  # refuse bad input early
    flags = [f"--checkpoint={checkpoint}"] * bool(checkpoint) + ["--json"] * options.json
    return launch("hybrid3d", ["eval", *flags, *options.settings], ranks)


def _plan(options: argparse.Namespace) -> int:
    from hybrid3d.planner.report import plan

    return plan(options, options.settings)


def _check(options: argparse.Namespace) -> int:
    from hybrid3d.commands.check.rl import check
    from hybrid3d.commands.check.supervised import check_supervised

    if options.command in SUPERVISED:
        if options.response or options.call:
            raise InputError(
                "--response and --call try a job of `hybrid3d train`; "
                f"leave out --{options.command}"
            )
        return check_supervised(options.command, options.settings)
    return check(options.settings, options.response, options.call)


def _report(options: argparse.Namespace) -> int:
    from hybrid3d.commands.report.page import write_report

    return write_report([run.expanduser() for run in options.runs], options.out)


def _rescore(options: argparse.Namespace) -> int:
    from hybrid3d.commands.rescore.command import rescore

    run = options.folder.expanduser()
    return rescore(run, options.settings, options.steps, options.examples, options.out)


def _init(options: argparse.Namespace) -> int:
    target = Path(f"{options.name}.yaml")
    try:
        with target.open("xb") as file:
            file.write((TEMPLATES / target).read_bytes())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from error
    command = options.name if options.name in SUPERVISED else "train"
    print(f"wrote {target}; edit it, and run: hybrid3d {command} {target}")
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from hybrid3d.commands.doctor import examine
    from hybrid3d.config import load_config
    from hybrid3d.launch import launch, local_ranks
    from hybrid3d.parallel_state.environment import under_launcher

    if under_launcher():
        examine()
    config = load_config(options.settings)
    return launch("hybrid3d.commands.doctor", [], local_ranks(config.trainer))


@display.showing("exporting")
def _export(options: argparse.Namespace) -> int:
    from hybrid3d.checkpoint.export import export
    from hybrid3d.runs.best import best_checkpoint
    from hybrid3d.runs.folder import latest_in
    from hybrid3d.runs.reading import reading_one_of

    choose = best_checkpoint if options.best else latest_in
    with reading_one_of(options.checkpoint.expanduser(), choose) as checkpoint:
        export(checkpoint, options.out.expanduser(), options.merge, options.base)
    print(printable(f"wrote {options.out} from {checkpoint}"))
    return 0


@display.showing("preparing the data")
def _data(options: argparse.Namespace) -> int:
    from hybrid3d.data.gsm8k import write_gsm8k

    for path, rows in write_gsm8k(options.out.expanduser(), options.source).items():
        print(printable(f"wrote {rows} rows to {path}"))
    return 0


def _bench(options: argparse.Namespace) -> int:
    from hybrid3d.commands.bench.run import bench

    return bench(options.settings, options.model, options.folder, options.steps, options.api)


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= MOST):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {MOST}")
    return int(text)


def _steps(text: str) -> range:
    if not (found := re.fullmatch(r"(\d+)|(\d*):(\d*)", text)):
        raise argparse.ArgumentTypeError("expected a step, or FIRST:LAST, of which both count")
    only, first, last = found.groups()
    return range(int(only or first or 0), int(only or last or sys.maxsize) + 1)


def _gpu_gib(text: str) -> float:
    with suppress(ValueError):
        if 1 <= float(text) <= MOST_GPU_GIB:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of GiB from 1 to {MOST_GPU_GIB}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _add_command_flags(parser: argparse.ArgumentParser, text: str) -> None:
    """Add --sft, --dpo and --rm, which say whose job the settings describe."""
    flags = parser.add_mutually_exclusive_group()
    for name in SUPERVISED:
        flags.add_argument(
            f"--{name}", dest="command", action="store_const", const=name, help=text.format(name)
        )
    parser.set_defaults(command="train")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hybrid3d", description="PPO and GRPO, from one copy of the weights.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    parser.add_argument("--version", action="version", version=f"hybrid3d {__version__}")

    def with_settings(name: str, run: Any, text: str, usage: str = SETTINGS) -> Any:
        """A command that takes all other arguments, in their order, as `settings`."""
        usage = f"%(prog)s [options] {usage}"
        command = commands.add_parser(
            name, help=text, description=text, usage=usage, allow_abbrev=False
        )
        command.set_defaults(run=run, settings=[])
        return command

    for name, text in {"train": "train a model by RL or distillation", **SUPERVISED}.items():
        with_settings(name, _train, text).set_defaults(command=name)

    evaluate = with_settings("eval", _eval, "score a model or a checkpoint on data.val_files")
    evaluate.add_argument(
        "--checkpoint", type=Path, help="a global_step_N folder, or a run's folder for its latest"
    )
    evaluate.add_argument("--json", action="store_true")

    plan = with_settings("plan", _plan, "estimate a job's memory and time, without GPUs or data")
    plan.add_argument("--gpu", type=str.lower, choices=CARDS, help="default: h100")
    plan.add_argument(
        "--gpu-memory",
        type=_gpu_gib,
        metavar="GIB",
        help="of each GPU; without --gpu, plans for an unlisted card on PCIe",
    )
    plan.add_argument("--nodes", type=_count, help="default: trainer.nnodes, or 1")
    plan.add_argument("--gpus-per-node", type=_count, help="default: trainer.n_gpus_per_node, or 8")
    plan.add_argument(
        "--host-memory", type=_count, metavar="GIB", help="of a node; default: 128 for each GPU"
    )
    plan.add_argument("--prompt-tokens", type=_count, help="a typical length; default: the limit")
    plan.add_argument("--response-tokens", type=_count, help="likewise")
    plan.add_argument("--image-tokens", type=_count, help="in a prompt; default: all of its tokens")
    plan.add_argument("--search", action="store_true", help="rank the layouts that are left open")
    _add_command_flags(plan, "plan a job of `hybrid3d {}`")
    plan.add_argument("--json", action="store_true")

    check = with_settings("check", _check, "try the data, the reward and the tools, without GPUs")
    _add_command_flags(check, "show which tokens `hybrid3d {}` would train on")
    check.add_argument(
        "--response", action="append", default=[], help="a text to score; may be repeated"
    )
    check.add_argument(
        "--call",
        action="append",
        nargs=2,
        default=[],
        metavar=("TOOL", "JSON"),
        help="a tool to call, and its arguments; may be repeated",
    )

    report = commands.add_parser("report", help="write a page of curves, samples and likely faults")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder")
    report.add_argument(
        "--out",
        type=Path,
        metavar="FILE.html",
        help="default: report.html in the first run's folder",
    )
    report.set_defaults(run=_report)

    rescore = with_settings(
        "rescore", _rescore, "try a changed reward on a run's dumps", "RUN [key=value ...]"
    )
    rescore.add_argument("folder", type=Path, metavar="RUN", help="a run's folder")
    rescore.add_argument(
        "--steps", type=_steps, default=":", metavar="FIRST:LAST", help="default: all"
    )
    rescore.add_argument(
        "--examples", type=_count, default=5, help="largest changes to show (default: %(default)s)"
    )
    rescore.add_argument(
        "--out", type=Path, metavar="FILE.jsonl", help="a new file for each response's two scores"
    )

    init = commands.add_parser("init", help="write a template to edit, as NAME.yaml")
    names = sorted(path.stem for path in TEMPLATES.glob("*.yaml"))
    init.add_argument("name", choices=names, metavar="NAME", help=", ".join(names))
    init.set_defaults(run=_init)

    with_settings(
        "doctor", _doctor, "show versions and GPUs, check the machine, and time a collective"
    )

    export = commands.add_parser("export", help="turn a checkpoint into a Hugging Face folder")
    export.add_argument(
        "checkpoint", type=Path, help="a global_step_N folder, or a run's folder for its latest"
    )
    export.add_argument("out", type=Path, help="a new or empty folder")
    export.add_argument(
        "--best", action="store_true", help="take the run's checkpoint with the best validation"
    )
    export.add_argument("--merge", action="store_true", help="add LoRA adapters to their base")
    export.add_argument("--base", help="the adapters' base model, if it has moved")
    export.set_defaults(run=_export)

    data = commands.add_parser("data", help="write a data set as verl's parquet rows")
    data.add_argument("name", choices=["gsm8k"])
    data.add_argument(
        "--out", type=Path, default=Path("~/data/gsm8k"), help="the folder (default: %(default)s)"
    )
    data.add_argument(
        "--source", type=Path, help="a folder with train and test files (default: the hub)"
    )
    data.set_defaults(run=_data)

    bench = with_settings(
        "bench",
        _bench,
        "time a workload, and print JSON",
        "[grpo-1.5b | ppo-1.5b | long-tail-1.5b | agent-1.5b | grpo-7b | ppo-7b | grpo-moe | "
        "grpo-qwen3.5-2b | lora-7b | host-adam-7b | 128k-1.5b | sft-1.5b | dpo-1.5b | tiny | "
        "reasoning-1.7b | turns-smollm2 | vision-3b | decode | switch | plan] [key=value ...]",
    )
    bench.add_argument(
        "--model", help="another shape, such as 1.5b, 7b, qwen3-4b, qwen3.5-2b, gpt-oss-20b or tiny"
    )
    bench.add_argument("--steps", type=int, help="timed steps or round trips, after a warm-up")
    bench.add_argument(
        "--api", help="run agent-1.5b through chat, responses, messages, completions or generate"
    )
    bench.add_argument("--folder", type=Path, help="keep the model, prompts and metrics here")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    note_start()
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and "settings" not in options:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.settings = rest
    with exit_on_error():
        return options.run(options)
