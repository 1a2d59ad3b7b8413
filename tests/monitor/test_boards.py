"""MLflow and SwanLab, through their own packages."""

import json

import pytest

from tests import ranks, tiny


@pytest.mark.ranks
def test_a_run_and_its_resume_reach_mlflow_and_swanlab(models, job, tmp_path, monkeypatch):
    settings = {
        "trainer__logger": "[mlflow,swanlab]",
        "trainer__save_freq": 1,
        "trainer__log_val_generations": 2,
        "data__val_files": tmp_path / "prompts.jsonl",
        "data__val_max_samples": 3,
    }
    env = {
        "SWANLAB_MODE": "offline",
        "SWANLAB_ROOT": str(tmp_path),
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    for steps in 1, 2:
        ranks.Launched(1, job(models("llama"), steps=steps, **settings), **env).succeeds()
    rows = tiny.read_lines(tmp_path / "run/metrics.jsonl")

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/run/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("hybrid3d").experiment_id])
    history = {
        m.step: m.value for m in client.get_metric_history(run.info.run_id, "actor/grad_norm")
    }
    assert history == {row["step"]: row["actor/grad_norm"] for row in rows[1:]}
    assert "val-core/tiny/acc/mean_at_1" in run.data.metrics
    table = json.loads(next(tmp_path.rglob("val/generations/0.json")).read_text())
    assert len(table["data"]) == 2

    stored = b"".join(path.read_bytes() for path in (tmp_path / "run/swanlab").rglob("*.swanlab"))
    assert b"actor/grad_norm" in stored and b"val/generations" in stored
