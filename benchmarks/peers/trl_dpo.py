"""Time TRL's DPOTrainer on dpo-1.5b, on one GPU: python -m benchmarks.peers.trl_dpo FOLDER"""

import argparse
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.peers import common
from benchmarks.peers.trl import OUTPUT
from benchmarks.peers.trl_sft import Recorder
from hybrid3d.commands.bench.workloads import WORKLOADS

NAME = "dpo-1.5b"


def as_texts(row: dict[str, Any]) -> dict[str, str]:
    """Return a row as text, to which TRL adds the EOS, as the workload's chat template does."""
    return {column: messages[0]["content"] for column, messages in row.items()}


def build_trainer(folder: Path, micro_batch: int, liger: bool) -> Any:
    """Write the model and data into `folder`, and build a trainer with these many pairs at once."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    model, rows = common.write_inputs(folder, NAME)
    workload = WORKLOADS[NAME]
    config = DPOConfig(
        output_dir=str(folder / "trl-output"),
        max_steps=common.TOTAL_STEPS,
        learning_rate=common.LEARNING_RATE,
        lr_scheduler_type="constant",
        weight_decay=common.WEIGHT_DECAY,
        max_length=workload.prompt_tokens + workload.response_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts // micro_batch,
        model_init_kwargs={"dtype": "bfloat16", "attn_implementation": "sdpa"},
        bf16=True,
        optim="adamw_torch_fused",
        use_liger_kernel=liger,
        gradient_checkpointing=False,
        **OUTPUT,
    )
    return DPOTrainer(
        str(model),
        args=config,
        train_dataset=Dataset.from_list([as_texts(row) for row in rows]),
        processing_class=AutoTokenizer.from_pretrained(model),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keep the model and data here")
    parser.add_argument("--micro-batch", type=int, default=8, help="pairs in a micro-batch")
    parser.add_argument("--no-liger", action="store_true", help="keep transformers' own layers")
    options = parser.parse_args()
    pairs = WORKLOADS[NAME].prompts
    if options.micro_batch < 1 or pairs % options.micro_batch:
        parser.error(f"--micro-batch must divide a step's {pairs} pairs")
    common.prepare_process()
    liger = not options.no_liger
    with common.stdout_to_stderr():
        trainer = build_trainer(options.folder.expanduser().resolve(), options.micro_batch, liger)
        recorder = Recorder(NAME)
        trainer.add_callback(recorder)
        trainer.train()
    common.print_report("trl", recorder.result(), micro_batch=options.micro_batch, liger=liger)


if __name__ == "__main__":
    main()
