"""The commands, as a user runs them."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hybrid3d.checkpoint import export
from hybrid3d.cli import main
from hybrid3d.commands.bench.workloads import WORKLOADS
from hybrid3d.config import load_config
from hybrid3d.config.programs import PROGRAMS, TRAINING
from hybrid3d.config.reference import reference
from hybrid3d.errors import InputError
from hybrid3d.job.job import resolve
from hybrid3d.models.families import read_model_spec
from hybrid3d.models.files import model_files
from hybrid3d.parallel_state.layout import GenerationLayout, Layout
from hybrid3d.terminal import printable
from tests import ROOT, oracle, ranks, tiny


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def hybrid3d(*arguments):
    return python("-m", "hybrid3d", *arguments)


def test_help_a_plan_and_a_bad_key_load_neither_torch_nor_vllm():
    plan = ["plan", ROOT / "configs/deepseek-v3.yaml"]
    for arguments, status in (["--help"], 0), (plan, 0), (["train", "data.sede=1"], 2):
        done = python("-X", "importtime", "-m", "hybrid3d", *arguments)
        assert done.returncode == status
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "argparse" in imported and not imported & {"torch", "vllm", "transformers"}
    assert done.stderr.endswith("unknown key data.sede; did you mean data.seed?\n")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_key_of_a_template_acts(path):
    notices = []
    load_config([str(path)], notices, PROGRAMS.get(path.stem, TRAINING))
    assert notices == []


def test_responses_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\r\nb\x9b") == "a\\x1b[2J\\r\nb\\x9b"


def test_incomplete_model_files_are_named(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    path, model = folder / "model.safetensors", read_model_spec(folder)
    weights = load_file(path)
    for content, message in (
        (
            {k: v for k, v in weights.items() if k != "lm_head.weight"},
            r"lm_head\.weight is missing",
        ),
        (weights | {"model.norm.weight": torch.ones(3)}, r"norm\.weight has shape \(3,\)"),
    ):
        save_file(content, folder / "new")
        (folder / "new").replace(path)
        with pytest.raises(InputError, match=message):
            model_files(folder, model)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors: not a readable"):
        model_files(folder, model)


@pytest.mark.ranks
def test_bad_data_is_one_message_and_status_2(models, job, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "fine"}\n{"question": 1}\n')
    done = hybrid3d("train", *job(models("llama"), trainer__n_gpus_per_node=2))
    assert done.returncode == 2
    (message,) = done.stderr.splitlines()
    assert "prompts.jsonl, line 2" in message
    assert "loading the models" not in done.stdout


@pytest.mark.ranks
def test_train_under_torchrun_then_export(models, job, tmp_path, monkeypatch, capsys):
    overrides = job(
        models("qwen3"),
        pp=2,
        data__val_files=tmp_path / "prompts.jsonl",
        data__val_max_samples=5,
        data__val_batch_size=2,
        critic__optim__lr=1,
        trainer="{test_freq:5,save_freq:5,log_val_generations:1}",
        trainer__logger="[console,tensorboard]",
        trainer__validation_data_dir=tmp_path / "validation",
    )
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    done = python(*torchrun, "-m", "hybrid3d.main_ppo", *overrides)
    assert done.returncode == 0, done.stderr
    for text in "TP1 x 2 replicas", "step 2/2  reward", "before (step 0", "after (step 2":
        assert done.stdout.count(text) == 1
    assert done.stderr.count("no effect (there is no critic): critic.optim.lr") == 1

    metrics = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert [(row["step"], "val-core/tiny/acc/mean@1" in row) for row in metrics] == [
        (0, True),
        (1, False),
        (2, True),
    ]
    samples = tiny.read_lines(tmp_path / "samples/2.jsonl")
    assert metrics[2]["perf/total_num_tokens"] == sum(
        len(s["prompt_ids"] + s["response_ids"]) for s in samples
    )
    assert metrics[2]["critic/score/mean"] == pytest.approx(sum(s["score"] for s in samples) / 16)
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.value for event in board.Scalars("actor/grad_norm")] == pytest.approx(
        [row["actor/grad_norm"] for row in metrics[1:]]
    )
    assert load_config([str(tmp_path / "run/config.yaml")]).actor.optim.lr == 1e-2

    # The export, in several files, gives the last validation's greedy answers.
    checkpoint, out = tmp_path / "run/global_step_2", tmp_path / "export"
    monkeypatch.setattr(export, "FILE_BYTES", 40_000)
    assert main(["export", str(checkpoint.parent), str(out)]) == 0  # It takes the latest.
    assert len(list(out.glob("model-*.safetensors"))) > 2
    held_out = tiny.read_lines(tmp_path / "validation/2.jsonl")
    assert len({s["uid"] for s in held_out}) == 5
    for s in held_out:
        ids = oracle.load(out).generate(
            torch.tensor([s["prompt_ids"]]), max_new_tokens=12, pad_token_id=100
        )
        assert ids[0].tolist() == s["prompt_ids"] + s["response_ids"]
    assert ranks.run(1, stock_vllm, out, held_out[0]["prompt_ids"]) == [held_out[0]["response_ids"]]

    def refused(source, target):
        with pytest.raises(SystemExit, match="2"):
            main(["export", str(source), str(target)])
        return capsys.readouterr().err

    assert "not an empty folder" in refused(checkpoint, out)
    assert "is not a checkpoint" in refused(tmp_path, tmp_path / "other")
    (checkpoint / "actor/weight-00001.safetensors").unlink()
    assert "weight-00001.safetensors" in refused(checkpoint, tmp_path / "other")
    (checkpoint / "checkpoint.json").write_text('{"format": 99}')
    assert "format 99" in refused(checkpoint, tmp_path / "other")
    assert not (tmp_path / "other").exists()


def stock_vllm(world, folder, prompt):
    """With vLLM's own loader, tokenizer and generation config."""
    from vllm import LLM, SamplingParams

    from hybrid3d.rollout.vllm import groups, models, settings

    groups.make_groups(GenerationLayout(1, Layout(1, 1, (1,))), world, peer_access=False)
    models.register_model_class("Qwen3ForCausalLM")
    on_cpu = {
        "worker_cls": settings.WORKERS["cpu"],
        "distributed_executor_backend": "external_launcher",
    }
    llm = LLM(
        str(folder), dtype="float32", enforce_eager=True, kv_cache_memory_bytes=2**20, **on_cpu
    )
    # In its caller's process, vLLM reads these stop tokens and then forgets to apply them.
    stop_ids = llm.llm_engine.model_config.try_get_generation_config()["eos_token_id"]
    greedy = SamplingParams(temperature=0, max_tokens=12, stop_token_ids=stop_ids)
    (output,) = llm.generate({"prompt_token_ids": prompt}, greedy)
    return list(output.outputs[0].token_ids)


@pytest.mark.ranks
def test_bench_runs_the_trainer_on_exact_token_counts():
    done = hybrid3d("bench", "tiny", "--steps=1", "data.train_batch_size=8")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["tokens_per_step"] == 8 * 2 * (16 + 8)
    assert result["seconds"].keys() >= {"step", "gen", "ref", "update_actor"}
    assert len(result["every_step_s"]) == 2
    assert result["start_up_s"] > 0 and result["rollout"]["fused_decode_share"] > 0.5
    assert "decode step   hybrid3d's" in done.stderr


@pytest.mark.ranks
@pytest.mark.parametrize("api", [[], ["--api=messages"]], ids=["tool_agent", "an API"])
def test_bench_runs_episodes_after_their_two_floors(api, tmp_path):
    small = "data.train_batch_size=1", "actor_rollout_ref.actor.ppo_mini_batch_size=1"
    small += "actor_rollout_ref.rollout.n=2", "data.max_response_length=256"
    done = hybrid3d(
        "bench", "agent-1.5b", "--model=tiny", "--steps=1", "--folder", tmp_path, *api, *small
    )
    assert done.returncode == 0, done.stderr
    result, episode = json.loads(done.stdout), 128 + 4 * 32 + 3 * 32
    _, instant, slowest, timed = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert result["tokens_per_step"] == instant["perf/total_num_tokens"] == 2 * episode
    assert slowest["perf/total_num_tokens"] == episode + 128 + 1
    assert result["seconds"]["gen"] == pytest.approx(timed["timing_s/gen"], abs=1e-3)
    floors = {"instant_tools": instant["timing_s/gen"], "slowest_episode": slowest["timing_s/gen"]}
    assert result["gen_floors_s"] == pytest.approx(floors, abs=1e-3)


def test_only_the_benchmark_on_real_weights_has_drafts(tmp_path):
    def drafts(name):
        settings = WORKLOADS[name].overrides(tmp_path, tmp_path, steps=1)
        return load_config(settings).rollout.speculative_tokens

    assert drafts("turns-smollm2") == 7
    assert drafts("reasoning-1.7b") == 0


@pytest.mark.ranks
def test_bench_revises_real_text_over_three_turns_with_drafts(models, tmp_path):
    model = models("llama", max_position_embeddings=4096)
    small = f"actor_rollout_ref.model.path={model}", "actor_rollout_ref.rollout.n=2"
    small += "data.train_batch_size=1", "actor_rollout_ref.actor.ppo_mini_batch_size=1"
    small += "data.max_prompt_length=1200", "data.max_response_length=800"
    small += ("actor_rollout_ref.rollout.speculative_tokens=7",)  # A CPU must be asked for them.
    done = hybrid3d("bench", "turns-smollm2", "--steps=1", "--folder", tmp_path, *small)
    assert done.returncode == 0, done.stderr
    assert "speculative_tokens" not in done.stderr  # as it would be if it had no effect
    last = tiny.read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert last["num_turns/mean"] == 6 and last["prompt_length/mean"] > 1000


@pytest.mark.ranks
@pytest.mark.parametrize("rank", [0, 2], ids=["plain", "LoRA"])
def test_bench_times_a_token_at_each_number_of_sequences(rank):
    small = "data.max_prompt_length=4", "data.max_response_length=6"
    lora = f"actor_rollout_ref.model.lora_rank={rank}"
    done = hybrid3d("bench", "decode", "--model=tiny", lora, *small)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert list(result["ms_per_token"]) == ["1", "8", "128"]
    assert result["fused_decode_share"] > 0


@pytest.mark.ranks
def test_bench_fine_tunes_on_ragged_rows():
    done = hybrid3d("bench", "sft-1.5b", "--model=tiny", "--steps=1", "data.train_batch_size=1")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["tokens_per_step"] > 128 and "gen" not in result["seconds"]


@pytest.mark.ranks
def test_bench_switch_moves_fewer_bytes_than_a_baseline_with_the_same_output():
    sizes = "{tensor_model_parallel_size:2,pipeline_model_parallel_size:2}"
    layout = f"actor_rollout_ref.actor.megatron={sizes}"
    rest = "actor_rollout_ref.rollout.tensor_model_parallel_size=2", "trainer.n_gpus_per_node=4"
    done = hybrid3d("bench", "switch", "--model=small", "--steps=1", layout, *rest)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["same_greedy_output"]
    shares = [result[name]["share_of_model_received"] for name in ("hybrid3d", "baseline")]
    assert shares == pytest.approx([0.25, 0.75], abs=0.001)
    assert result["hybrid3d"]["peak_weight_ratio"] < 1.2


@pytest.mark.ranks
def test_doctor_checks_the_node_and_sums_over_the_ranks():
    done = hybrid3d("doctor", "trainer.n_gpus_per_node=2")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\nlocked memory ") == 1
    assert "over 2 ranks" in done.stdout and "the sum is right" in done.stdout
    assert f"torch               {torch.__version__.partition('+')[0]}" in done.stdout


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text().endswith(reference())


@pytest.mark.ranks
def test_a_second_run_in_a_folder_loses_nothing_of_the_first(models, job, tmp_path):
    for steps in 3, 2:
        settings = {"steps": steps, "trainer__save_freq": 2, "trainer__resume_mode": "disable"}
        ranks.run(1, ranks.just_fit, job(models("llama"), **settings))
    saved = sorted(
        str(path.relative_to(tmp_path / "run")) for path in tmp_path.rglob("global_step_*")
    )
    assert saved == ["earlier.1/global_step_2", "earlier.1/global_step_3", "global_step_2"]
    assert len(tiny.read_lines(tmp_path / "run/earlier.1/metrics.jsonl")) == 3
    assert (tmp_path / "samples/2.1.jsonl").exists()
    assert len({path.stat().st_mode for path in tmp_path.glob("run/global_step_2/actor/*.*")}) == 1
    with pytest.raises(InputError, match="give this run another folder"):
        resolve(load_config(job(tmp_path / "run/global_step_2/actor")), 1)
