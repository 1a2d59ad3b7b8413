"""The `hybrid3d` command. Each subcommand imports what it needs, so that --help is quick."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hybrid3d.errors import exit_on_error

SETTINGS = "[CONFIG.yaml] [key=value ...]"


def _train(options: argparse.Namespace) -> int:
    from hybrid3d.config import load_config
    from hybrid3d.launch import launch, local_ranks
    from hybrid3d.main_ppo import train
    from hybrid3d.parallel_state.environment import under_launcher
    from hybrid3d.planner.job import resolve
    from hybrid3d.rank import run_rank

    if under_launcher():
        run_rank(train, options.settings)
    config = load_config(options.settings)
    ranks = local_ranks(config)
    resolve(config, ranks)  # refuse a bad config before any rank starts
    return launch("hybrid3d.main_ppo", options.settings, ranks)


def _export(options: argparse.Namespace) -> int:
    from hybrid3d.training.export import export

    export(options.checkpoint.expanduser(), options.out.expanduser())
    print(f"wrote {options.out}")
    return 0


def _data(options: argparse.Namespace) -> int:
    from hybrid3d.data.gsm8k import write_gsm8k

    for path, rows in write_gsm8k(options.out.expanduser(), options.source).items():
        print(f"wrote {rows} rows to {path}")
    return 0


def _bench(options: argparse.Namespace) -> int:
    from hybrid3d.bench.run import bench

    return bench(options.arguments, options.model, options.folder, options.steps)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hybrid3d", description="PPO and GRPO, from one copy of the weights."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train a model", usage=f"%(prog)s {SETTINGS}")
    train.add_argument("settings", nargs="*", help="a YAML file first, then overrides")
    train.set_defaults(run=_train)

    export = commands.add_parser("export", help="turn a checkpoint into a Hugging Face folder")
    export.add_argument("checkpoint", type=Path, help="a global_step_N folder")
    export.add_argument("out", type=Path, help="a new or empty folder")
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

    bench = commands.add_parser("bench", help="time a workload or the switch, and print JSON")
    bench.add_argument(
        "arguments",
        nargs="*",
        metavar="[WORKLOAD] [key=value ...]",
        help="grpo-1.5b (the default), ppo-1.5b, long-tail-1.5b, grpo-7b, grpo-moe, tiny, switch "
        "or plan; then overrides",
    )
    bench.add_argument("--model", help="another shape: 1.5b, 7b, 30b-a3b-cut, 671b, small, tiny")
    bench.add_argument("--steps", type=int, help="timed steps or round trips, after a warm-up")
    bench.add_argument("--folder", type=Path, help="keep the model, prompts and metrics here")
    bench.set_defaults(run=_bench)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and (options.run is not _bench or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # overrides that follow a flag
        options.arguments += rest
    with exit_on_error():
        return options.run(options)
