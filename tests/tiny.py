"""Tiny models of awkward shapes, prompts for them, and the settings of a small run."""

import copy
import json
import random
import string

import numpy as np
import torch
import transformers

from hybrid3d.batch.segments import samples_of
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.batch.turn import SamplingParams, Tokens, Turn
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
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"sliding_window": 7}  # shorter than any sequence
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
MROPE = {"rope_theta": 1e3, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]} | WINDOW
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 24}
OWN_SHAPES = {
    "qwen3_moe": EXPERTS,
    "deepseek_v3": DEEPSEEK,
    "mistral": WINDOW,
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "qwen3_5_text": DELTA_NET | {"rope_parameters": {"rope_type": "default"} | MROPE},
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "glm4_moe": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "routed_scaling_factor": 1.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "gpt_oss": WINDOW
    | {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
    "gemma3_text": ALTERNATING
    | {
        "query_pre_attn_scalar": 24,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "olmo3": ALTERNATING | {"rope_scaling": YARN},
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
QWEN_TOWER = TOWER | {
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}
VISION = {
    "qwen3_5": QWEN_TOWER,
    "qwen3_5_moe": QWEN_TOWER,
    "gemma3": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4},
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


def config_of(family, **changes):
    """The keywords of a tiny config, for a text model."""
    shape = SHAPE | OWN_SHAPES.get(family, {}) | changes
    if family == "deepseek_v3":
        shape["num_key_value_heads"] = 8
        del shape["head_dim"]
    if family in ("qwen2", "olmo3"):  # which have no head size of their own
        shape["hidden_size"] = shape.pop("head_dim") * shape["num_attention_heads"]
    return copy.deepcopy(shape) | {"eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None}


def write_model(folder, family, classifier=False, seed=0, generation=None, **changes):
    """No weight is zero or one, so that a skipped bias or norm shows."""
    if family == "kimi_k2":  # which transformers knows only as DeepSeek-V3
        write_model(folder, "deepseek_v3", classifier, seed, generation, **changes)
        config = json.loads((folder / "config.json").read_text()) | {"model_type": family}
        (folder / "config.json").write_text(json.dumps(config))
        return folder
    if family in VISION:
        text = config_of(f"{family}_text", **changes)
        config = transformers.AutoConfig.for_model(
            family,
            text_config=text,
            vision_config=VISION[family],
            tie_word_embeddings=text["tie_word_embeddings"],
            **{"mm_tokens_per_image": 4} if family == "gemma3" else {},
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(family, **config_of(family, **changes))
        if classifier:
            config.num_labels, config.pad_token_id = 1, 0
            model = transformers.AutoModelForSequenceClassification.from_config(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    biases = [(name, b) for name, b in model.named_buffers() if name.endswith("correction_bias")]
    for name, weight in [*model.named_parameters(), *biases]:
        std = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.2
        mean = float("norm" in name and bool(weight.any()))  # Some norms multiply by 1 + weight.
        weight.data.normal_(-2 if name.endswith("A_log") else mean, std, generator=generator)
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")  # as published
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
    "cp": "actor_rollout_ref.actor.megatron.context_parallel_size",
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
        "custom_reward_function__path": "pkg://hybrid3d.commands.bench.workloads",
        "reward__num_workers": 1,
        "trainer__default_local_dir": out / "run",
        "trainer__rollout_data_dir": out / "samples",
        "trainer__logger": "console",
        "trainer__save_freq": -1,  # else a test's second run would resume its first
        "steps": 2,
    } | changes
    keys = (key.split("__") for key in settings)
    full = (".".join([SHORT.get(first, first), *rest]) for first, *rest in keys)
    return [f"{key}={value}" for key, value in zip(full, settings.values(), strict=True)]


def sft_overrides(model, out, rows):
    """One epoch of SFT in batches of 4, on rows that it writes to `out`/sft.jsonl."""
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    (out / "sft.jinja").write_text(template)
    turns = ({"user": f"say {n}", "assistant": string.ascii_letters[n] * 3} for n in range(rows))
    chats = ([{"role": role, "content": text} for role, text in each.items()] for each in turns)
    write_rows(out / "sft.jsonl", ({"messages": chat} for chat in chats))
    return [
        f"model.path={model}",
        f"model.custom_chat_template={out / 'sft.jinja'}",
        f"data.train_files={out / 'sft.jsonl'}",
        f"trainer.default_local_dir={out / 'run'}",
        *["data.train_batch_size=4", "data.max_length=64"],
        *["trainer.total_epochs=1", "trainer.logger=console"],
    ]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def trajectory(group, prompt_ids, ids=(), mask=None, log_probs=None, **fields):
    """With these tokens after its prompt, all of them sampled unless `mask` says otherwise."""
    prompt = Prompt(f"row {group}", [], "", None, {}, np.array(prompt_ids, np.int32))
    made, zeros = Trajectory(prompt, group, **fields), np.zeros(len(ids), np.int32)
    mask = np.ones(len(ids), bool) if mask is None else np.array(mask, bool)
    log_probs = zeros.astype(np.float32) if log_probs is None else log_probs
    made.set_tokens(Tokens(np.array(ids, np.int32), mask, log_probs, zeros))
    return made


def sample(group, prompt_ids, ids, mask=None):
    """What a model gets of such a trajectory."""
    return samples_of(trajectory(group, prompt_ids, ids, mask))[0]


def request(prompt_ids, max_tokens, seed=0, temperature=1.0, top_k=-1, top_p=1.0):
    """A turn that has yet to be sampled."""
    sampling = SamplingParams(max_tokens, seed, temperature, top_p, top_k)
    return Turn(np.array(prompt_ids, np.int32), sampling)
