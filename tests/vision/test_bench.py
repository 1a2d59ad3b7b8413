"""`hybrid3d bench vision-3b` runs at a tiny size."""

import json
import subprocess
import sys

import pytest
import transformers

from tests import tiny


@pytest.mark.ranks
def test_the_benchmark_has_exact_token_counts_and_a_model_that_transformers_loads(tmp_path):
    small = ["data.train_batch_size=2", "actor_rollout_ref.actor.ppo_mini_batch_size=2"]
    small += ["actor_rollout_ref.rollout.n=2", "data.max_response_length=8"]
    small += [f"trainer.rollout_data_dir={tmp_path / 'dumps'}"]
    command = [sys.executable, "-m", "hybrid3d", "bench", "vision-3b", "--model=vl-tiny"]
    printed = subprocess.check_output([*command, "--steps=1", "--folder", tmp_path, *small])
    result = json.loads(printed)
    assert result["tokens_per_step"] == 2 * 2 * (640 + 8)
    assert result["rollout"]["fused_decode_share"] > 0.5
    assert result["switch"]["peak_weight_ratio"] >= 1
    images = [row["images"] for row in tiny.read_lines(tmp_path / "dumps/2.jsonl")]
    assert [image["tokens"] for (image,) in images] == [500] * 4
    assert len({image["digest"] for (image,) in images}) == 2

    _, report = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "model-vl-tiny", output_loading_info=True
    )
    assert not any(report.values())
