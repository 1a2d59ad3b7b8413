"""`hybrid3d bench` times training steps, decoding or the switch to generation, and prints JSON."""

import json
import os
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from hybrid3d.commands.bench.decode import SEQUENCES
from hybrid3d.commands.bench.pictures import TOKENS_PER_PICTURE
from hybrid3d.commands.bench.workloads import (
    APIS,
    DECODED_BY_US,
    SHAPES,
    WORKLOADS,
    Workload,
    write_config,
    write_model,
)
from hybrid3d.config import Config, load_config
from hybrid3d.config.programs import PROGRAMS, TRAINING, Program
from hybrid3d.errors import InputError, RunError
from hybrid3d.job.decoding import why_config_keeps_vllms_step
from hybrid3d.job.job import Job, resolve
from hybrid3d.launch import RANK_PROGRAMS, launch, local_ranks
from hybrid3d.models.hub import model_folder
from hybrid3d.parallel_state.environment import STARTED, seconds_since_start

WARM_UP_STEPS = 1


def bench(
    arguments: list[str], shape: str | None, folder: Path | None, steps: int | None, api: str | None
) -> int:
    named = bool(arguments) and "=" not in arguments[0]
    name, overrides = arguments[0] if named else "grpo-1.5b", arguments[named:]
    if name not in (choices := [*WORKLOADS, "decode", "switch", "plan"]):
        raise InputError(f"there is no workload {name!r}; choose from {', '.join(choices)}")
    if shape not in (None, *SHAPES):
        raise InputError(f"--model: there is no shape {shape!r}; choose from {', '.join(SHAPES)}")
    if shape and name in WORKLOADS and WORKLOADS[name].pretrained:
        raise InputError(f"{name} needs real weights: name them in actor_rollout_ref.model.path")
    if steps is not None and steps < 1:
        raise InputError("--steps must be at least 1")
    if steps and name == "decode":
        raise InputError("decode has no --steps; data.max_response_length says how long it runs")
    if api not in (None, *APIS):
        raise InputError(f"--api: there is no API {api!r}; choose from {', '.join(APIS)}")
    if api and name != "agent-1.5b":
        raise InputError("--api is only for the workload agent-1.5b")
    with tempfile.TemporaryDirectory(prefix="hybrid3d-bench-") as scratch:
        folder = (folder or Path(scratch)).expanduser().resolve()
        if name == "decode":
            return _decode(folder, shape or "qwen3-4b", overrides)
        if name == "switch":
            return _switch(folder, shape, steps or 5, overrides)
        if name == "plan":
            return _plan(folder, shape or "671b", overrides)
        return _workload(name, folder, shape, steps, api, overrides)


def _start(module: str, settings: list[str], config: Config) -> int:
    """Launch the ranks with their output on stderr, which leaves stdout for the JSON result."""
    return launch(module, settings, local_ranks(config.trainer), stdout=sys.stderr)


def _check(settings: list[str], program: Program = TRAINING) -> Job:
    config = load_config(settings, program=program)
    return resolve(config, local_ranks(config.trainer))


def _hardware() -> dict[str, Any]:
    import torch

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    libraries = "torch", "vllm", "megatron-core", "transformers"
    return {"device": device, "versions": {name: version(name) for name in libraries}}


def _prepare_pretrained(
    workload: Workload, folder: Path, steps: int, overrides: list[str]
) -> list[str]:
    from hybrid3d.commands.bench.revising import write_passages

    settings = [*workload.overrides(Path(str(workload.pretrained)), folder, steps), *overrides]
    config = load_config(settings)
    model = model_folder(str(config.model.path), "actor_rollout_ref.model.path")
    prompts = config.data.train_batch_size * steps
    folder.mkdir(parents=True, exist_ok=True)
    write_passages(folder / "prompts.jsonl", prompts, model, config.data.max_prompt_length)
    return settings


def prepare(workload: Workload, folder: Path, steps: int, overrides: list[str]) -> list[str]:
    """Write a workload's model and prompts into `folder`, and return the overrides for its run."""
    if workload.pretrained:
        return _prepare_pretrained(workload, folder, steps, overrides)
    model = folder / f"model-{workload.shape}"
    settings = [*workload.overrides(model, folder, steps), *overrides]
    write_config(model, workload.shape)
    job = _check(settings, PROGRAMS[workload.command])
    config = job.config
    data = config.data
    if workload.has_pictures and not job.actor.model.tower:
        raise InputError(
            "this workload has images, and needs a vision tower: --model vl-3b or vl-tiny"
        )
    if workload.has_pictures and data.max_prompt_length < TOKENS_PER_PICTURE:
        raise InputError(f"data.max_prompt_length must hold an image's {TOKENS_PER_PICTURE} tokens")
    if not (model / "model.safetensors").exists():
        write_model(model, workload.shape)
    prompts = data.train_batch_size * steps
    tokens = data.max_prompt_length if workload.command == "train" else workload.prompt_tokens
    workload.write_prompts(folder / "prompts.jsonl", prompts, tokens)
    if workload.api:
        from hybrid3d.commands.bench.agent import add_plans

        add_plans(folder / "prompts.jsonl", data, config.rollout)
    return settings


def _workload(
    name: str,
    folder: Path,
    shape: str | None,
    steps: int | None,
    api: str | None,
    overrides: list[str],
) -> int:
    shape = shape or WORKLOADS[name].shape
    workload = WORKLOADS[name]._replace(shape=shape, api=api)
    program = PROGRAMS[workload.command]
    config, warm_up = load_config(overrides, program=program), WARM_UP_STEPS
    if config.partial_rollouts:  # short and long steps take turns, over about this many
        warm_up = config.trainer.v1.sampler.max_off_policy_threshold or 8
    untimed = warm_up + len(workload.floors)
    before_writing = seconds_since_start()
    settings = prepare(workload, folder, untimed + (steps or max(2, warm_up)), overrides)
    os.environ[STARTED] = str(time.time() - before_writing)  # A user's model is there already.
    config = load_config(settings, program=program)
    module, *arguments = RANK_PROGRAMS[workload.command]
    if status := _start(module, [*arguments, *settings], config):
        return status

    lines = Path(config.trainer.default_local_dir, "metrics.jsonl").read_text().splitlines()
    every_step = [row for row in map(json.loads, lines) if "timing_s/step" in row]
    timed = every_step[untimed:] or every_step
    check_decode_step(shape, config, timed)

    def means(prefix: str) -> dict[str, float]:
        keys = dict.fromkeys(key for row in timed for key in row if key.startswith(prefix))
        values = {key: [row[key] for row in timed if key in row] for key in keys}
        return {key.removeprefix(prefix): round(fmean(each), 4) for key, each in values.items()}

    tokens, seconds = means("perf/")["total_num_tokens"], means("timing_s/")
    result = {
        "workload": name,
        "model": shape,
        "overrides": overrides,
        "tokens_per_s": round(tokens / seconds["step"]),
        "tokens_per_step": round(tokens),
        "start_up_s": round(every_step[0]["perf/start_up_s"], 1),
        "seconds": seconds,
        "every_step_s": [round(row["timing_s/step"], 2) for row in every_step],
        "mfu": means("perf/mfu/"),
        "mfu_computed": means("perf/mfu_computed/"),
        "peak_memory_gib": round(
            max(row.get("memory/device_used_gb", row["perf/cpu_memory_used_gb"]) for row in timed),
            1,
        ),
        "ranks": local_ranks(config.trainer),
        "memory_gib": means("memory/"),
        "switch": means("switch/"),
        "rollout": means("rollout/"),
    } | ({"agent": means("agent/")} if config.rollout.has_agents else {})
    if api:
        result["api"] = api
    if workload.floors and not config.partial_rollouts:
        rows = {name: every_step[index] for index, name in workload.floors.items()}
        result["gen_floors_s"] = {name: round(row["timing_s/gen"], 4) for name, row in rows.items()}
    print(json.dumps(result | _hardware()))
    return 0


def check_decode_step(shape: str, config: Config, steps: list[dict[str, float]]) -> None:
    """Fail a benchmark that should have run our decode step, and has timed vLLM's instead."""
    if shape not in DECODED_BY_US or not config.generates:
        return
    if config.model.dtype not in (None, "bfloat16") or why_config_keeps_vllms_step(config.rollout):
        return
    if not any(step["rollout/fused_decode_share"] for step in steps):
        raise RunError("vLLM's decode step ran instead of hybrid3d's; the log above says why")


def _decode(folder: Path, shape: str, overrides: list[str]) -> int:
    workload = Workload(shape, prompts=max(SEQUENCES), samples=2, response_tokens=512)
    held_out = [
        f"data.val_files={folder / 'prompts.jsonl'}",
        "actor_rollout_ref.rollout.val_kwargs={do_sample:true,temperature:1}",
    ]
    settings = prepare(workload, folder, 1, [*held_out, *overrides])
    config = load_config(settings)
    path = folder / "decode.json"
    if status := _start("hybrid3d.commands.bench.decode", [str(path), *settings], config):
        return status
    result = json.loads(path.read_text())
    check_decode_step(shape, config, [{"rollout/fused_decode_share": result["fused_decode_share"]}])
    print(json.dumps({"model": shape, "overrides": overrides} | result | _hardware()))
    return 0


def _switch(folder: Path, shape: str | None, trips: int, overrides: list[str]) -> int:
    hardware = _hardware()
    shape = shape or ("small" if hardware["device"] == "CPU" else "7b")
    write_config(model := folder / f"model-{shape}", shape)
    settings = [
        f"actor_rollout_ref.model.path={model}",
        "algorithm.adv_estimator=grpo",
        "trainer.n_gpus_per_node=1",
        f"trainer.default_local_dir={folder}",
        f"trainer.total_training_steps={trips}",
    ]
    if hardware["device"] == "CPU":
        settings += [
            "data.train_batch_size=8",
            "data.max_prompt_length=16",
            "data.max_response_length=16",
        ]
    elif shape == "7b":
        settings.append(
            f"actor_rollout_ref.rollout.engine_kwargs.vllm.kv_cache_memory_bytes={40 * 2**30}"
        )
    settings += overrides
    job = _check(settings)
    if job.actor.layout.ep > 1 or job.actor.strategy != "megatron":
        raise InputError("the baseline gathers over TP and PP only, not over EP or FSDP shards")
    if status := _start("hybrid3d.commands.bench.switch", settings, job.config):
        return status
    result = json.loads((folder / "switch.json").read_text())
    print(json.dumps({"model": shape, "overrides": overrides} | result | hardware))
    return 0


def _plan(folder: Path, shape: str, overrides: list[str]) -> int:
    from hybrid3d.commands.bench.plan import time_plan

    write_config(folder := folder / f"model-{shape}", shape)
    model = f"actor_rollout_ref.model.path={folder}"
    config = load_config([model, "algorithm.adv_estimator=grpo", *overrides])
    per_node = config.trainer.n_gpus_per_node or 8
    job = resolve(config, per_node * (config.trainer.nnodes or 1))
    timed = time_plan(job.actor.model, job.generation, per_node)
    print(json.dumps({"model": shape, "overrides": overrides} | timed))
    return 0
