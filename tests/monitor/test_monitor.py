"""WandB, the timeline, vLLM's counters and the warnings."""

import json
import struct
from itertools import pairwise

import pytest

from hybrid3d.monitor.advice import Advice
from tests import ranks, tiny


def wandb_history(path):
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), 7, []  # LevelDB's log format, in blocks of 32 KiB
    while (at := at + (-at % 2**15 if -at % 2**15 < 7 else 0)) < len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        parts.append(content[at + 7 : (at := at + 7 + size)])
        if kind not in (1, 4):  # a whole record, or the end of one
            continue
        data, parts = b"".join(parts), []
        if items := Record.FromString(data).history.item:
            yield {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}


@pytest.mark.ranks
def test_a_run_and_its_resume_reach_wandb_and_the_timeline(models, job, tmp_path):
    blocks = 16 * 2 * 3 * 2 * 16 * 4  # bytes
    settings = {
        "pp": 2,
        "trainer__logger": "wandb",
        "trainer__save_freq": 1,
        "rollout__disable_log_stats": False,
        "rollout__ignore_eos": True,
        "data__max_response_length": 40,
        "rollout__engine_kwargs__vllm__kv_cache_memory_bytes": 8 * blocks,
    }
    homes = dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **homes}
    for steps in 1, 2:
        ranks.Launched(2, job(models("llama"), steps=steps, **settings), **env).succeeds()
    rows, files = tiny.read_lines(tmp_path / "run/metrics.jsonl"), sorted(tmp_path.rglob("*.wandb"))
    assert len({path.name for path in files}) == 1, "one id"
    logged = [row for path in files for row in wandb_history(path)]
    for name in "step", "actor/grad_norm", "switch/bucket_ms_max":
        assert [row[name] for row in logged] == [row[name] for row in rows]
    assert rows[0]["rollout/preemptions"] > 0 and rows[0]["switch/bucket_ms_max"] > 0
    assert rows[0]["rollout/vllm/generation_tokens"] == 8 * 40

    events = json.loads((tmp_path / "run/timeline.json").read_text().rstrip(",\n") + "]")
    for rank in 0, 1:
        own = [event for event in events if event["pid"] == rank]
        names = [event["name"] for event in own]
        assert (
            names.count("gen") == names.count("update_actor") == names.count("save_checkpoint") == 2
        )
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1000 for a, b in pairwise(own))
    first = next(event for event in events if event["name"] == "gen")
    assert first["dur"] / 1e6 == pytest.approx(rows[0]["timing_s/gen"], abs=1e-5)


FINE = {
    "switch/to_generation_ms": 99,
    "switch/to_training_ms": 9,
    "switch/least_ms": 10,
    "switch/bucket_ms_max": 4,
    "switch/bucket_least_ms": 1,
    "train/num_gen_batches": 1,
    "rollout/kv_cache_usage_max": 0.8,
}


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"switch/to_generation_ms": 101}, "rollout.tensor_model_parallel_size"),
        ({"switch/to_generation_ms": 190, "switch/least_ms": 100}, None),
        ({"switch/to_generation_ms": 190, "train/num_gen_batches": 2}, None),
        ({"switch/bucket_ms_max": 6}, "pipeline_model_parallel_size"),
        ({"switch/bucket_ms_max": 6, "switch/bucket_least_ms": 4}, None),
        ({"rollout/kv_cache_usage_max": 0.6}, "gpu_memory_utilization"),
    ],
)
def test_a_lasting_fault_is_warned_of_once(change, key):
    advice, steps = (
        Advice(generates=True, on_gpu=True),
        [change, change, {}, change, change, change, {}, *[change] * 4],
    )
    said = [(n, text) for n, each in enumerate(steps) for text in advice.after_step(FINE | each)]
    assert [(n, key in text) for n, text in said] == [(5, True)] * bool(key)
