"""Time TRL's SFTTrainer on sft-1.5b, on one GPU: python -m benchmarks.peers.trl_sft FOLDER"""

import argparse
from pathlib import Path
from typing import Any

from transformers import AttentionInterface, AutoTokenizer, TrainerCallback

from benchmarks.peers import common, kernels
from benchmarks.peers.common import clock
from benchmarks.peers.trl import OUTPUT
from hybrid3d.commands.bench.workloads import WORKLOADS

NAME = "sft-1.5b"
IGNORED = -100  # This is transformers' label for a token without loss.


def tokenize(row: dict[str, Any], tokenizer: Any) -> dict[str, list[int]]:
    """Return a row's ids and labels. The workload's chat template only joins the messages."""
    prompt, answer = tokenizer([message["content"] for message in row["messages"]])["input_ids"]
    return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}


def build_trainer(folder: Path, row_tokens: int) -> Any:
    """Write the model and data into `folder`, and build a trainer that packs rows of this size."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model, rows = common.write_inputs(folder, NAME)
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = [tokenize(row, tokenizer) for row in rows]
    step_tokens = sum(len(row["input_ids"]) for row in rows) / common.TOTAL_STEPS
    AttentionInterface.register(kernels.ATTENTION, kernels.PackedAttention())
    config = SFTConfig(
        output_dir=str(folder / "trl-output"),
        max_steps=common.TOTAL_STEPS,
        learning_rate=common.LEARNING_RATE,
        lr_scheduler_type="constant",
        weight_decay=common.WEIGHT_DECAY,
        packing=True,
        padding_free=True,
        max_length=row_tokens,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=int(step_tokens // row_tokens),
        model_init_kwargs={"dtype": "bfloat16", "attn_implementation": kernels.ATTENTION},
        bf16=True,
        optim="adamw_torch_fused",
        use_liger_kernel=True,
        gradient_checkpointing=False,
        **OUTPUT,
    )
    return SFTTrainer(str(model), args=config, train_dataset=Dataset.from_list(rows))


class Recorder(TrainerCallback):
    """Notes the time and the count of tokens at the end of each step."""

    def __init__(self, workload: str) -> None:
        self.workload = workload
        self.ends: list[tuple[float, float]] = []

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "grad_norm" in logs:  # The summary after the last step has none.
            self.ends.append((clock(), logs["num_tokens"]))

    def result(self) -> dict[str, Any]:
        (start, before), (end, after) = self.ends[common.WARM_UP_STEPS - 1], self.ends[-1]
        steps = len(self.ends) - common.WARM_UP_STEPS
        return {
            "workload": self.workload,
            "tokens_per_s": round((after - before) / (end - start)),
            "tokens_per_step": round((after - before) / steps),
            "seconds": {"step": round((end - start) / steps, 3)},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keep the model and data here")
    parser.add_argument("--row-tokens", type=int, default=19456, help="in a packed micro-batch")
    options, workload = parser.parse_args(), WORKLOADS[NAME]
    if options.row_tokens < (longest := workload.prompt_tokens + workload.response_tokens):
        parser.error(f"--row-tokens must hold the longest conversation, of {longest} tokens")
    common.prepare_process()
    with common.stdout_to_stderr():
        trainer = build_trainer(options.folder.expanduser().resolve(), options.row_tokens)
        trainer.add_callback(recorder := Recorder(NAME))
        trainer.train()
    settings = {"row_tokens": options.row_tokens, "attention": kernels.ATTENTION_KERNEL}
    common.print_report("trl", recorder.result(), **settings)


if __name__ == "__main__":
    main()
