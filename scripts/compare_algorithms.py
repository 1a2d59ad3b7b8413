"""Train the quickstart task under five algorithms, and plot the curves.

python scripts/compare_algorithms.py OUT_DIR [--jobs N] [key=value ...]
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt

QUICKSTART = Path(__file__).parent.parent / "configs/quickstart.yaml"
ACTOR = "actor_rollout_ref.actor"
HELD_OUT, EXPLAINED = "val-core/hybrid3d/sums/acc/mean@8", "critic/vf_explained_var"

# Two updates per step, so that the clipping rules differ.
COMMON = [
    "trainer={n_gpus_per_node:1,total_training_steps:26,total_epochs:999,test_freq:2}",
    "trainer.save_freq=-1",
    "data.train_batch_size=32",
    "actor_rollout_ref.rollout.val_kwargs.n=8",
    f"{ACTOR}.megatron.pipeline_model_parallel_size=1",
    f"{ACTOR}.ppo_mini_batch_size=16",
    f"{ACTOR}.optim.lr=2e-5",
]
ALGORITHMS = {
    "PPO": ["algorithm.adv_estimator=gae", "critic={ppo_mini_batch_size:8,optim:{lr:5e-5}}"],
    "GRPO": [f"{ACTOR}.use_kl_loss=true"],
    "RLOO": ["algorithm.adv_estimator=rloo"],
    "DAPO": [
        f"{ACTOR}.clip_ratio_high=0.28",
        "algorithm.filter_groups.enable=true",
        "data.gen_batch_size=168",
        "trainer.total_epochs=40",  # ends the run, once few groups still have a wrong answer
        "reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:4,penalty_factor:0.1}",
    ],
    "GSPO": [
        f"{ACTOR}.policy_loss.loss_mode=gspo",
        f"{ACTOR}={{clip_ratio_low:3e-4,clip_ratio_high:4e-4}}",
    ],
}


def train(name: str, out: Path, overrides: list[str]) -> list[dict[str, float]]:
    settings = [*COMMON, *ALGORITHMS[name], f"trainer.default_local_dir={out / name}", *overrides]
    with (out / f"{name}.log").open("w") as log:
        command = [sys.executable, "-m", "hybrid3d", "train", str(QUICKSTART), *settings]
        subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, check=True)
    return [json.loads(line) for line in (out / name / "metrics.jsonl").read_text().splitlines()]


def curve(rows: list[dict[str, float]], key: str) -> tuple[list[float], list[float]]:
    return [row["step"] for row in rows if key in row], [row[key] for row in rows if key in row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--jobs", type=int, default=1, help="runs that share the GPU at once")
    options = parser.parse_intermixed_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = pool.map(lambda name: train(name, options.out, options.overrides), ALGORITHMS)
        plot(dict(zip(ALGORITHMS, runs, strict=True)), options.out / "algorithms.png")


def plot(results: dict[str, list[dict[str, float]]], path: Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), width_ratios=[3, 2])
    for name, rows in results.items():
        steps, accuracy = curve(rows, HELD_OUT)
        left.plot(steps, accuracy, label=name)
        print(
            f"{name}: held-out accuracy {accuracy[0]:.2f} -> {accuracy[-1]:.2f} at step {steps[-1]}"
        )
    steps, explained = curve(results["PPO"], EXPLAINED)
    right.plot(steps, explained)
    print(f"PPO: explained variance {max(explained):.2f} at its highest")
    left.set(xlabel="step", title="Held-out accuracy (sampled)", ylim=(0, 1))
    right.set(xlabel="step", title="PPO's explained variance (cut at -0.2)", ylim=(-0.2, 1))
    left.legend(frameon=False)
    figure.savefig(path, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    main()
