"""Print models' KL to a teacher: python -m benchmarks.teacher_kl ROWS TEACHER MODEL [MODEL ...]

Each model samples a response to each row's prompt with transformers. The figure is the mean over
those tokens of the exact KL from the model's distribution to the teacher's.
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hybrid3d.data.rows import read_rows

SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": 16}


@torch.no_grad()
def divergences(model: Any, teacher: Any, prompt: torch.Tensor) -> torch.Tensor:
    ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), **SAMPLING)
    own, theirs = (
        each(ids).logits[0, prompt.shape[1] - 1 : -1].log_softmax(-1) for each in (model, teacher)
    )
    return (own.exp() * (own - theirs)).sum(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("teacher")
    parser.add_argument("models", nargs="+")
    options = parser.parse_args()
    teacher = AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.float32)
    for name in options.models:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        template = AutoTokenizer.from_pretrained(name).apply_chat_template
        torch.manual_seed(0)
        chats = (row["prompt"] for _, row in read_rows(options.rows))
        prompts = (template(c, add_generation_prompt=True, return_tensors="pt") for c in chats)
        found = torch.cat([divergences(model, teacher, each["input_ids"]) for each in prompts])
        print(f"{name}: {found.mean():.3f} over {len(found)} tokens", flush=True)


if __name__ == "__main__":
    main()
