"""Accept hybrid3d on a node of 8 GPUs, with no downloads: .venv/bin/python scripts/accept.py

It checks gradients in several layouts against transformers, times the switch, and runs PPO at the
shape of Qwen2-7B. The exit status is 0 if all is within the limits.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TOKENS_PER_S_PER_GPU, MEMORY_GB, SWITCH_MS = 2800, 80, 100


def python(*arguments: str, **options: Any) -> "subprocess.CompletedProcess[str]":
    print("+", *arguments, file=sys.stderr, flush=True)
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, text=True, **options)


def bench(*arguments: str) -> Any:
    done = python("-m", "hybrid3d", "bench", *arguments, stdout=subprocess.PIPE)
    print(done.stdout, end="", flush=True)
    return None if done.returncode else json.loads(done.stdout)


def verdicts(layouts_pass: bool, switch: Any, ppo: Any) -> list[tuple[str, bool]]:
    found = [("gradients match transformers", layouts_pass)]
    found += [("the switch benchmark runs", bool(switch)), ("PPO runs", bool(ppo))]
    if switch:
        slowest = max(switch["hybrid3d"][f"to_{side}_ms"] for side in ("generation", "training"))
        found.append(("the same output as a stock vLLM", switch["same_greedy_output"]))
        found.append((f"switch {slowest:.0f} ms, at most {SWITCH_MS}", slowest <= SWITCH_MS))
    if ppo:
        speed, memory = ppo["tokens_per_s"] / ppo["ranks"], ppo["peak_memory_gib"] * 2**30 / 1e9
        text = f"{speed:,.0f} tokens/s per GPU, at least {TOKENS_PER_S_PER_GPU:,}"
        found.append((text, speed >= TOKENS_PER_S_PER_GPU))
        found.append((f"peak memory {memory:.1f} GB, at most {MEMORY_GB}", memory <= MEMORY_GB))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the script on two CPU ranks")
    tiny = parser.parse_args().tiny
    names = "close_to_transformers or five_large_updates or without_requests or equal_the_devices"
    tests = ["-m", "gpu", "-k", names]
    (ranks, tp, pp, generation_tp), shape, size = (8, 4, 2, 2), "--model=7b", []
    if tiny:
        tests = ["tests/test_layouts.py::test_a_run_equals_transformers[TP2-1]"]
        (ranks, tp, pp, generation_tp), shape = (2, 2, 1, 1), "--model=tiny"
        size = ["data={train_batch_size:256,max_prompt_length:8,max_response_length:8}"]
    elif python("-c", "import torch; exit(torch.cuda.device_count() < 8)").returncode:
        parser.error("this needs 8 GPUs; --tiny needs none")
    common = shape, f"trainer.n_gpus_per_node={ranks}"
    layout = (
        f"actor_rollout_ref.actor.megatron.tensor_model_parallel_size={tp}",
        f"actor_rollout_ref.actor.megatron.pipeline_model_parallel_size={pp}",
        f"actor_rollout_ref.rollout.tensor_model_parallel_size={generation_tp}",
    )
    found = verdicts(
        python("-m", "pytest", "-q", *tests).returncode == 0,
        bench("switch", *common, *layout),
        bench("ppo-7b", *common, *size),
    )
    for text, passed in found:
        print("pass" if passed else "FAIL", text)
    return 0 if all(passed for _, passed in found) else 1


if __name__ == "__main__":
    sys.exit(main())
