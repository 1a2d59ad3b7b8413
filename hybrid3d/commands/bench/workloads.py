"""Define the benchmarks' models, prompts and settings. Weights are random, but for drafts."""

import json
import math
import random
import string
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.commands.bench import pictures
from hybrid3d.models.families import describe
from hybrid3d.models.known import KNOWN, KNOWN_WITH_TOWERS, TIED, config, with_tower
from hybrid3d.models.storage import nested

SHAPES: dict[str, dict[str, Any]] = {
    "1.5b": KNOWN["Qwen/Qwen2.5-1.5B"],
    "7b": KNOWN["Qwen/Qwen2-7B"],
    "14b": KNOWN["Qwen/Qwen2.5-14B"],
    "30b-a3b-cut": KNOWN["Qwen/Qwen3-30B-A3B"] | {"num_hidden_layers": 4},  # The full model has 48.
    "qwen3-1.7b": KNOWN["Qwen/Qwen3-1.7B"],
    "smollm2-1.7b": config("llama", 24, 2048, 8192, 32, 32, 49152, 8192, **TIED),
    "qwen3.5-2b": KNOWN["Qwen/Qwen3.5-2B"],
    "qwen3-4b": KNOWN["Qwen/Qwen3-4B"],
    # These two have fewer experts than the real ones, but a token reads as many weights.
    "qwen3-30b-a3b": KNOWN["Qwen/Qwen3-30B-A3B"] | {"num_experts": 16},
    "gpt-oss-20b": KNOWN["openai/gpt-oss-20b"] | {"num_local_experts": 4},
    "671b": KNOWN["deepseek-ai/DeepSeek-V3"],
    "small": config("qwen2", 16, 512, 1792, 8, 4, 4096, 32768),  # It has 61M parameters.
    "tiny": config("qwen2", 4, 128, 256, 4, 2, 512, 32768, **TIED),
}
SHAPES["vl-3b"] = KNOWN_WITH_TOWERS["Qwen/Qwen2.5-VL-3B"]
SHAPES["vl-tiny"] = with_tower(
    "qwen2_5_vl",
    SHAPES["tiny"] | {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
    {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2},
)
# Our decode step must serve these shapes. The others have latent attention, or heads of 32.
DECODED_BY_US = sorted(SHAPES.keys() - {"671b", "tiny", "vl-tiny"})
NORMS = "norm.weight", "norm1.weight", "norm2.weight", "ln_q.weight"
AGENT_LOOPS = Path(__file__).with_name("agent.yaml")
AGENT_FLOORS = {1: "instant_tools", 2: "slowest_episode"}  # The keys count the steps before each.
NO_DRAFTS = "actor_rollout_ref.rollout.speculative_tokens=0"  # Random weights take none, or loop.
APIS = "chat", "responses", "messages", "completions", "generate"  # the agents in api_agents.py


class Workload(NamedTuple):
    shape: str
    prompts: int
    samples: int
    prompt_tokens: int = 128
    response_tokens: int = 256  # Every response has this length, unless there is a median.
    median_tokens: int | None = None  # If set, lengths are log-normal, up to `response_tokens`.
    updates: int = 1
    estimator: str = "grpo"
    pretrained: str | None = None  # If set, this real model explains real passages.
    settings: tuple[str, ...] = ()
    command: str = "train"  # Under any other, the responses are in the data.
    floors: Mapping[int, str] = {}  # These steps generate less than the others, for comparison.
    api: str | None = None  # If set, the episodes are those of an agent on this API.
    has_pictures: bool = (
        False  # Each prompt then begins with one, whose tokens count in its length.
    )

    def overrides(self, model: Path, folder: Path, steps: int) -> list[str]:
        """Return the config overrides for this workload. All other keys keep their defaults."""
        max_length = f"data.max_length={self.prompt_tokens + self.response_tokens}"
        return [
            f"actor_rollout_ref.model.path={model}",
            f"data.train_files={folder / 'prompts.jsonl'}",
            f"data.train_batch_size={self.prompts}",
            *(self._rl_overrides() if self.command == "train" else [max_length]),
            "trainer.n_gpus_per_node=1",
            f"trainer.total_training_steps={steps}",
            f"trainer.default_local_dir={folder / 'run'}",
            "trainer.resume_mode=disable",
            "trainer.save_freq=-1",
            *self.settings,
            *(self._api_overrides() if self.api else []),
        ]

    def _api_overrides(self) -> list[str]:
        return [
            f"actor_rollout_ref.rollout.agent.function={__package__}.api_agents.{self.api}",
            "actor_rollout_ref.rollout.agent.function_workers=8",
            "actor_rollout_ref.rollout.agent.on_failure=stop",
            "actor_rollout_ref.rollout.multi_turn.function_tool_path=null",
            "data.shuffle=false",  # Each row holds what its episodes do in their step.
        ]

    def _rl_overrides(self) -> list[str]:
        return [
            f"data.max_prompt_length={self.prompt_tokens}",
            f"data.max_response_length={self.response_tokens}",
            f"actor_rollout_ref.rollout.n={self.samples}",
            "actor_rollout_ref.rollout.ignore_eos=true",
            f"actor_rollout_ref.actor.ppo_mini_batch_size={self.prompts // self.updates}",
            "actor_rollout_ref.actor.use_kl_loss=true",
            f"algorithm.adv_estimator={self.estimator}",
            f"custom_reward_function.path=pkg://{__name__}",
            "trainer.keep_samples=false",
            *([] if self.pretrained else [NO_DRAFTS]),
        ]

    def response_lengths(self, row: Mapping[str, Any]) -> list[int]:
        """Return the lengths of a row's responses, in a workload that has a median."""
        return [min(length, self.response_tokens) for length in row["max_response_length"]]

    def write_prompts(self, path: Path, count: int, tokens: int) -> None:
        rng = random.Random(0)
        if self.has_pictures:
            tokens -= pictures.TOKENS_PER_PICTURE
        with path.open("w") as file:
            for number in range(count):
                text = "".join(rng.choices(string.ascii_letters, k=tokens))
                row: dict[str, Any] = {"prompt": [{"role": "user", "content": text}]}
                if self.has_pictures:
                    row["prompt"][0]["content"] = f"<image>{text}"
                    row["images"] = [str(pictures.write_picture(path.parent / "pictures", number))]
                if median := self.median_tokens:
                    lengths = (median * rng.lognormvariate(0, 1) for _ in range(self.samples))
                    row["max_response_length"] = [math.ceil(length) for length in lengths]
                if self.command == "dpo":
                    for side in "chosen", "rejected":
                        answer = "".join(
                            rng.choices(string.ascii_letters, k=self.response_tokens - 1)
                        )
                        row[side] = [{"role": "assistant", "content": answer}]  # and the EOS
                if self.command == "sft":
                    length = self.response_lengths(row)[0]
                    answer = "".join(rng.choices(string.ascii_letters, k=length - 1))  # and the EOS
                    row = {"messages": [*row["prompt"], {"role": "assistant", "content": answer}]}
                print(json.dumps(row), file=file)


WORKLOADS = {
    "grpo-1.5b": Workload("1.5b", prompts=128, samples=5),
    "ppo-1.5b": Workload(
        "1.5b",
        prompts=640,
        samples=1,
        estimator="gae",
        # Two models' Adam state leaves an 80 GB card this much room for activations.
        settings=tuple(
            f"{role}.ppo_max_token_len_per_gpu=8192"
            for role in ("actor_rollout_ref.actor", "critic")
        ),
    ),
    "long-tail-1.5b": Workload(
        "1.5b", prompts=128, samples=5, response_tokens=8192, median_tokens=512, updates=4
    ),
    "reasoning-1.7b": Workload(
        "qwen3-1.7b",
        prompts=32,
        samples=8,
        response_tokens=8192,
        median_tokens=1536,
        updates=2,
        settings=("actor_rollout_ref.rollout.gpu_memory_utilization=0.7",),
    ),
    "turns-smollm2": Workload(  # bench/revising.py has its text and its turns.
        "smollm2-1.7b",
        pretrained="HuggingFaceTB/SmolLM2-1.7B-Instruct",
        prompts=16,
        samples=8,
        prompt_tokens=3456,
        response_tokens=1536,
        settings=(
            f"actor_rollout_ref.rollout.agent.agent_loop_config_path={AGENT_LOOPS}",
            "actor_rollout_ref.rollout.agent.default_agent_loop=reviser",
            "actor_rollout_ref.rollout.ignore_eos=false",
            "actor_rollout_ref.rollout.gpu_memory_utilization=0.7",
        ),
    ),
    "agent-1.5b": Workload(  # bench/agent.py has its turns and its tool.
        "1.5b",
        prompts=128,
        samples=5,
        response_tokens=1024,
        settings=(
            f"actor_rollout_ref.rollout.agent.agent_loop_config_path={AGENT_LOOPS}",
            "actor_rollout_ref.rollout.agent.default_agent_loop=sleeper",
            "actor_rollout_ref.rollout.multi_turn.function_tool_path=pkg://hybrid3d.commands.bench.tools",
            "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=4",
            "actor_rollout_ref.rollout.multi_turn.max_concurrent_calls=640",
        ),
        floors=AGENT_FLOORS,
    ),
    "grpo-7b": Workload(  # This needs a card of 141 GB.
        "7b",
        prompts=128,
        samples=5,
        settings=(
            "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=5632",
            "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu=16384",
            "actor_rollout_ref.ref.megatron.param_offload=true",
            "actor_rollout_ref.actor.optim.override_optimizer_config="
            "{use_precision_aware_optimizer:true,exp_avg_dtype:bf16,exp_avg_sq_dtype:bf16}",
        ),
    ),
    "host-adam-7b": Workload(  # This needs a card of 80 GB, and 104 GiB of host memory.
        "7b",
        prompts=128,
        samples=5,
        settings=(
            "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=4096",
            "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu=16384",
            "actor_rollout_ref.ref.megatron.param_offload=true",
            "actor_rollout_ref.actor.optim.override_optimizer_config.optimizer_cpu_offload=true",
        ),
    ),
    "128k-1.5b": Workload(
        "1.5b",
        prompts=1,
        samples=2,
        prompt_tokens=130048,
        response_tokens=512,
        settings=(
            "actor_rollout_ref.model.override_config.max_position_embeddings=131072",
            "actor_rollout_ref.model.enable_gradient_checkpointing=true",
            "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=131072",
        ),
    ),
    "lora-7b": Workload(
        "7b",
        prompts=128,
        samples=5,
        settings=(
            "actor_rollout_ref.model.lora_rank=32",
            "actor_rollout_ref.rollout.gpu_memory_utilization=0.8",
        ),
    ),
    "vision-3b": Workload(
        "vl-3b",
        prompts=128,
        samples=5,
        prompt_tokens=pictures.TOKENS_PER_PICTURE + 138,
        has_pictures=True,
        settings=(
            "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=3840",
            "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu=15360",
            "actor_rollout_ref.ref.megatron.param_offload=true",
            "actor_rollout_ref.actor.optim.override_optimizer_config="
            "{use_precision_aware_optimizer:true,exp_avg_dtype:bf16,exp_avg_sq_dtype:bf16}",
        ),
    ),
    "sft-1.5b": Workload(
        "1.5b",
        prompts=256,
        samples=1,
        response_tokens=3968,
        median_tokens=512,
        settings=(
            "optim.lr=1e-6",
            "data.max_token_len_per_gpu=16384",
            "entropy_from_logits_with_chunking=false",
        ),
        command="sft",
    ),
    "dpo-1.5b": Workload(
        "1.5b",
        prompts=128,
        samples=2,
        prompt_tokens=512,
        response_tokens=512,
        settings=("data.max_token_len_per_gpu=15360", "entropy_from_logits_with_chunking=false"),
        command="dpo",
    ),
    "ppo-7b": Workload(  # This needs eight cards of 80 GB.
        "7b",
        prompts=1024,
        samples=1,
        prompt_tokens=512,
        response_tokens=512,
        updates=4,
        estimator="gae",
        settings=(
            "trainer.n_gpus_per_node=8",
            "ppo_max_token_len_per_gpu=3072",
            "critic.ppo_max_token_len_per_gpu=3072",
        ),
    ),
    "grpo-qwen3.5-2b": Workload("qwen3.5-2b", prompts=128, samples=5),
    "grpo-moe": Workload("30b-a3b-cut", prompts=128, samples=5),
    "tiny": Workload("tiny", prompts=4, samples=2, prompt_tokens=16, response_tokens=8),
}


def compute_score(solution_str: str, **_: Any) -> float:
    """Return a hash of the response as its score, so that no advantage is zero."""
    return zlib.crc32(solution_str.encode()) / 2**32


def write_config(folder: Path, shape: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = describe(SHAPES[shape])
    rest: dict[str, Any] = {"architectures": [model.family.causal_class], "eos_token_id": 0}
    if model.vision:
        rest["architectures"] = ["Qwen2_5_VLForConditionalGeneration"]
        rest |= pictures.special_ids(model.vocab_size)
    rest["transformers_version"] = "5.0.0"  # This avoids a warning about old tokenizers.
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | rest))


def write_model(folder: Path, shape: str) -> None:
    import torch
    from safetensors.torch import save_file
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    write_config(folder, shape)
    model = describe(SHAPES[shape]).with_tower()
    # Without merges, a letter is a token. The remaining entries only give each id a text.
    vocab = ["<eos>", *sorted(ByteLevel.alphabet())]
    vocab += [f"w{index}" for index in range(len(vocab), model.vocab_size)]
    if model.tower:
        vocab[-len(pictures.SPECIAL_TOKENS) :] = pictures.SPECIAL_TOKENS.values()
    special = dict.fromkeys(["eos_token", "pad_token", "unk_token"], "<eos>")
    tokenizer = Qwen2Tokenizer({token: index for index, token in enumerate(vocab)}, [], **special)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    if model.tower:
        pictures.write_processor(folder, tokenizer)
    else:
        tokenizer.save_pretrained(folder)

    # Each tensor is a random slice of one long draw, which is much quicker than a draw per tensor.
    sizes = {name: torch.Size(size) for name, size in model.shapes().items()}
    generator, spare = torch.Generator().manual_seed(0), 2**20
    noise = torch.empty(max(size.numel() for size in sizes.values()) + spare, dtype=torch.bfloat16)
    noise.normal_(std=0.02, generator=generator)
    starts = torch.randint(spare, [len(sizes)], generator=generator).tolist()
    tensors = {
        name: noise[start : start + size.numel()].view(size).clone()
        for start, (name, size) in zip(starts, sizes.items(), strict=True)
    }
    for name in (name for name in tensors if name.endswith(NORMS)):
        tensors[name].fill_(not model.final_norm.zero_centered or ".linear_attn." in name)
    if model.tower:
        tensors = {nested(model, name): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
