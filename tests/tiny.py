"""Tiny models of awkward shapes, prompts for them, and the settings of a small run."""

import copy
import json
import random
import string

import numpy as np
import torch
import transformers

from hybrid3d.batch.trajectory import SamplingParams, Tokens, Trajectory
from hybrid3d.data.prompts import Prompt

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,  # not hidden / heads
    "vocab_size": 101,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
# Shapes that the GPU's kernels accept.
GPU_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 4}
DEEPSEEK = {
    "q_lora_rank": 24,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
    },
}
GPU_DEEPSEEK = {
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 128,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
}
STOP_IDS = list(range(8))  # many, so that responses differ in length
TEMPLATE = (
    "{{ bos_token }}{% if tools %}tools {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def write_tokenizer(folder, template=TEMPLATE, order=1):
    """100 entries, a character each. The pad id is the EOS."""
    characters = [*(string.ascii_letters + string.digits + string.punctuation), "Ġ", "Ċ"]
    words = ["<eos>", "<bos>", "<x>", "<y>", *characters[::order]]
    tokenizer = transformers.Qwen2Tokenizer(
        {word: index for index, word in enumerate(words)},
        [],
        bos_token="<bos>",
        **dict.fromkeys(["eos_token", "pad_token", "unk_token"], "<eos>"),
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_model(folder, family, classifier=False, seed=0, generation=None, **changes):
    """No weight is zero or one, so that a skipped bias or norm shows."""
    shape = SHAPE | changes
    if family == "qwen3_moe":
        shape = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32} | shape
    if family == "deepseek_v3":
        shape = SHAPE | DEEPSEEK | changes | {"num_key_value_heads": 8}
        del shape["head_dim"]
    if family == "qwen2":  # which has no head size of its own
        shape["hidden_size"] = shape.pop("head_dim") * shape["num_attention_heads"]
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(shape))
    config.eos_token_id, config.bos_token_id, config.pad_token_id = 0, 1, None
    if classifier:
        config.num_labels, config.pad_token_id = 1, 0
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    biases = [(name, b) for name, b in model.named_buffers() if name.endswith("correction_bias")]
    for name, weight in [*model.named_parameters(), *biases]:
        std = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.2
        weight.data.normal_(float("norm" in name), std, generator=generator)
    model.save_pretrained(folder)
    settings = {"eos_token_id": STOP_IDS} | (generation or {})
    (folder / "generation_config.json").write_text(json.dumps(settings))
    if classifier:  # its own vocabulary and template, ending in the pad token
        template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<eos>{% endfor %}"
        write_tokenizer(folder, template, order=-1)
    else:
        write_tokenizer(folder)
    return folder


def row(content, truth="1", source="tiny", **more):
    return {
        "prompt": [{"role": "user", "content": content}],
        "data_source": source,
        "reward_model": {"style": "rule", "ground_truth": truth},
        **more,
    }


def write_rows(path, rows):
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


def write_prompts(path, count):
    rng = random.Random(0)
    texts = ("".join(rng.choices(string.ascii_letters, k=rng.randint(1, 25))) for _ in range(count))
    return write_rows(path, map(row, texts))


SHORT = {
    "actor": "actor_rollout_ref.actor",
    "model": "actor_rollout_ref.model",
    "ref": "actor_rollout_ref.ref",
    "rollout": "actor_rollout_ref.rollout",
    "tp": "actor_rollout_ref.actor.megatron.tensor_model_parallel_size",
    "pp": "actor_rollout_ref.actor.megatron.pipeline_model_parallel_size",
    "ep": "actor_rollout_ref.actor.megatron.expert_model_parallel_size",
    "expert_tp": "actor_rollout_ref.actor.megatron.expert_tensor_parallel_size",
    "gen_ep": "actor_rollout_ref.rollout.expert_parallel_size",
    "gen_tp": "actor_rollout_ref.rollout.tensor_model_parallel_size",
    "steps": "trainer.total_training_steps",
}


def overrides(model, prompts, out, **changes):
    """In `changes`, `__` stands for a dot, and the first word may be one of SHORT."""
    settings = {
        "model__path": model,
        "data__train_files": prompts,
        "data__train_batch_size": 4,
        "data__max_prompt_length": 48,
        "data__max_response_length": 12,
        "rollout__n": 4,
        "actor__optim__lr": 1e-2,
        "actor__optim__eps": 1e-3,  # else Adam turns rounding noise into whole steps
        "algorithm__adv_estimator": "grpo",
        "custom_reward_function__path": "pkg://hybrid3d.bench.workloads",
        "reward__num_workers": 1,
        "trainer__default_local_dir": out / "run",
        "trainer__rollout_data_dir": out / "samples",
        "trainer__logger": "console",
        "steps": 2,
    } | changes
    keys = (key.split("__") for key in settings)
    full = (".".join([SHORT.get(first, first), *rest]) for first, *rest in keys)
    return [f"{key}={value}" for key, value in zip(full, settings.values(), strict=True)]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def trajectory(group, prompt_ids, ids=(), mask=None, log_probs=None, **fields):
    """With these tokens after its prompt, all of them sampled unless `mask` says otherwise."""
    prompt = Prompt(f"row {group}", [], "", None, {}, np.array(prompt_ids, np.int32))
    made, zeros = Trajectory(prompt, group, **fields), np.zeros(len(ids), np.int32)
    mask = np.ones(len(ids), bool) if mask is None else np.array(mask, bool)
    log_probs = zeros.astype(np.float32) if log_probs is None else log_probs
    made.extend(Tokens(np.array(ids, np.int32), mask, log_probs, zeros))
    return made


def request(prompt_ids, max_tokens, seed=0, temperature=1.0):
    """A trajectory that has yet to be generated."""
    return trajectory(0, prompt_ids, sampling=SamplingParams(max_tokens, seed, temperature))
