"""Time TRL's GRPOTrainer on vision-3b: python -m benchmarks.peers.trl_vision FOLDER"""

import argparse
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers import common
from benchmarks.peers.trl import Recorder, Tuning, build_trainer
from hybrid3d.commands.bench.workloads import WORKLOADS
from hybrid3d.vision import attention
from hybrid3d.vision.tower import embed_patches_without_cudnn

NAME = "vision-3b"
WORKLOAD = WORKLOADS[NAME]
CACHE_BYTES = 10 * 2**30  # A step's tokens take 8.4 GiB if each group shares its prompt.
VLLM_CHANGES = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "skip_mm_profiling": True}


def tokenize_each_group_once(trainer: Any) -> None:
    """Spare TRL from processing a picture for each response, only to count its tokens."""
    tokenize = trainer._tokenize_prompts

    def by_group(prompts: list[Any]) -> list[list[Any]]:
        ids_and_images = tokenize(prompts[:: WORKLOAD.samples])
        return [[each for each in own for _ in range(WORKLOAD.samples)] for own in ids_and_images]

    trainer._tokenize_prompts = by_group


def mark_each_picture_once(llm: Any, marker: int) -> None:
    """Give vLLM one token for each picture. It would expand the first of TRL's 500 to 500 more."""
    generate = llm.generate

    def marked_once(prompts: list[Any], **options: Any) -> Any:
        for prompt in prompts:
            ids = prompt["prompt_token_ids"]
            pairs = zip([None, *ids], ids, strict=False)
            prompt["prompt_token_ids"] = [
                own for before, own in pairs if not before == own == marker
            ]
        return generate(prompts, **options)

    llm.generate = marked_once


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keep the model, prompts and pictures here")
    parser.add_argument("--micro-batch", type=int, default=20, help="in sequences")
    parser.add_argument("--recompute", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--sleep", action="store_true", help="free vLLM's memory for the update")
    options = parser.parse_args()
    if options.micro_batch < 1 or common.RESPONSES % options.micro_batch:
        parser.error(f"--micro-batch must divide the step's {common.RESPONSES} sequences")
    grpo_changes = {
        "gradient_checkpointing": options.recompute,
        "vllm_enable_sleep_mode": options.sleep,
        "vllm_max_model_length": WORKLOAD.prompt_tokens + WORKLOAD.response_tokens,
    }
    tuning = Tuning(options.micro_batch, CACHE_BYTES)
    common.prepare_process()
    with common.stdout_to_stderr():
        folder = options.folder.expanduser().resolve()
        threads = torch.get_num_threads()
        trainer = build_trainer(folder, NAME, tuning, grpo_changes, VLLM_CHANGES)
        torch.set_num_threads(threads)  # vLLM leaves one, and resizes pictures with torch.
        trainer.processing_class.image_processor.device = trainer.accelerator.device
        tokenize_each_group_once(trainer)
        mark_each_picture_once(trainer.vllm_generation.llm, trainer.model.config.image_token_id)
        for model in filter(None, [trainer.model, trainer.ref_model]):
            embed_patches_without_cudnn(model)
            # Without flash-attn, transformers would call SDPA once for each window of an image.
            model.model.visual.config._attn_implementation_internal = attention.NAME
        trainer.add_callback(recorder := Recorder(trainer))
        trainer.train()
    result = common.summarize(recorder.steps, prompt_tokens=WORKLOAD.prompt_tokens)
    settings = {name: value for name, value in vars(options).items() if name != "folder"}
    common.print_report("trl", result, workload=NAME, **settings)


if __name__ == "__main__":
    main()
