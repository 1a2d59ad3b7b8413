"""Declares every config key, under verl's name, with its type, default and meaning.

A default of None that stands for another key's value is filled in by `defaults.filled_in`.
A config is frozen, and `copies` makes one with other values.
"""

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from hybrid3d.config.limits import (
    MAX_COUNT,
    MAX_GROUP_SIZE,
    MAX_LORA_RANK,
    MAX_PROCESSES,
    MAX_PROMPTS,
    MAX_RANKS,
    MAX_RESPONSES,
    MAX_SEED,
    MAX_TEXT_LENGTH,
    MAX_TOKENS,
    MAX_TOP_K,
)
from hybrid3d.config.vllm_arguments import with_whole_cache_bytes


def key(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default, description=meaning, **limits)


def section(kind: type[BaseModel], **defaults: Any) -> Any:
    return Field(default_factory=lambda: kind(**defaults))


def _expand_dtype_name(dtype: Any) -> Any:
    return {"bf16": "bfloat16", "fp32": "float32"}.get(str(dtype), dtype)


def _check_path_parts(path: str) -> str:
    if any(len(part.encode(errors="replace")) > 255 for part in path.split("/")):
        raise ValueError("each part of a path may have at most 255 bytes")
    return path


ModelPath = Annotated[str, AfterValidator(_check_path_parts)]
Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1000)]],
    BeforeValidator(lambda v: [v] * bool(v) if isinstance(v, str | None) else v),
]
TokenIds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**31)]],
    BeforeValidator(lambda v: v if v not in (None, "") else []),
]
Beta = Annotated[float, Field(ge=0, lt=1)]
Aggregation = Literal[
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
]
KlKind = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3",
    "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+",
]  # fmt: skip
Strategy = Literal["megatron", "fsdp2", "fsdp", "fsdp1"]
STRATEGY = "Whether Megatron's DDP or FSDP spreads the model over DP ranks."


def _without_model_config(overrides: dict[str, Any]) -> dict[str, Any]:
    """Lift the overrides out of `model_config`, where verl's Megatron configs have them."""
    nested = overrides.get("model_config") or {}
    if not isinstance(nested, dict):
        raise ValueError("model_config should be a section")
    return {name: value for name, value in overrides.items() if name != "model_config"} | nested


OverrideConfig = Annotated[dict[str, Any], AfterValidator(_without_model_config)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and kind in (int, float, int | None, float | None):
            raise ValueError("Input should be a number")
        return value

    @field_validator("*")
    @classmethod
    def _limit_text_length(cls, value: Any, info: ValidationInfo) -> Any:
        for text in value if isinstance(value, list) else [value]:
            is_name = isinstance(text, str) and info.field_name != "custom_chat_template"
            if is_name and len(text) > MAX_TEXT_LENGTH:
                raise ValueError(f"a name or path may have at most {MAX_TEXT_LENGTH} characters")
        return value


SKIPPED_TURNS = 0.75


def _skipped_share(given: float | bool) -> float:
    if isinstance(given, bool):
        return SKIPPED_TURNS if given else 0.0
    if not 0 <= given <= 0.99:
        raise ValueError("should be true, false, or a share from 0 to 0.99")
    return given


class Data(Section):
    train_files: Names = key(
        [], "Parquet or JSON files, folders of parquet parts, or `hf://datasets/ID`."
    )
    train_weights: list[Annotated[float, Field(ge=0)]] = key(
        [], "Each file's share of the prompts; without them, all rows are drawn equally often."
    )
    skip_solved: Annotated[float | bool, AfterValidator(_skipped_share)] = key(
        0.0,
        "The share of its turns that a prompt sits out after a group that was all right; "
        f"`true` is {SKIPPED_TURNS}.",
    )
    val_files: Names = key([], "Files of held-out prompts. Without them there is no validation.")
    train_batch_size: int = key(1024, "Prompts per step, over all ranks.", ge=1, le=MAX_PROMPTS)
    gen_batch_size: int = key(
        None, "Prompts to generate for in each round of group filtering.", ge=1, le=MAX_PROMPTS
    )
    val_batch_size: int | None = key(
        None, "Validation prompts at a time; null is all.", ge=1, le=MAX_COUNT
    )
    max_prompt_length: int = key(
        512, "The most tokens in a prompt, after the chat template.", ge=1, le=MAX_TOKENS
    )
    max_response_length: int = key(512, "The most tokens in a response.", ge=1, le=MAX_TOKENS)
    filter_overlong_prompts: bool = key(
        False, "Drop prompts over `max_prompt_length`, and count them."
    )
    truncation: Literal["error", "left", "right", "middle"] = key(
        "error", "The part of an overlong prompt to cut off, if it is not filtered."
    )
    prompt_key: str = key("prompt", "The column that holds the chat messages.")
    reward_fn_key: str = key("data_source", "The column that picks the scorer.")
    shuffle: bool = key(True, "Draw the prompts in a new order each epoch.")
    seed: int = key(1, "Seeds the order of prompts and of mini-batches.", ge=0, le=MAX_SEED)
    train_max_samples: int = key(
        -1, "Use only this many training rows; -1 is all.", ge=-1, le=MAX_COUNT
    )
    val_max_samples: int = key(
        -1, "Use only this many validation rows; -1 is all.", ge=-1, le=MAX_COUNT
    )
    apply_chat_template_kwargs: dict[str, Any] = key({}, "Keyword arguments for the chat template.")
    image_key: str = key("images", "The column with a row's images.")
    allow_image_urls: bool = key(
        False, "Fetch the images that rows, tools or requests give as HTTP URLs."
    )
    mm_processor_kwargs: dict[str, Any] = key(
        {}, "Keyword arguments for the model's image processor, such as `max_pixels`."
    )
    max_image_pixels: int = key(
        2**26, "The most pixels in an image, before it is resized.", ge=1, le=MAX_COUNT
    )
    max_length: int = key(
        1024, "In `sft`, `dpo` and `rm`, the most tokens in a conversation.", ge=2, le=MAX_TOKENS
    )
    messages_key: str = key("messages", "In SFT, the column that holds the conversation.")
    tools_key: str = key("tools", "In SFT, the column that holds the tools' schemas.")
    enable_thinking_key: str = key(
        "enable_thinking", "In SFT, the column that gives the chat template `enable_thinking`."
    )
    ignore_input_ids_mismatch: bool = key(
        False, "In SFT, accept assistant messages that do not begin as the generation prompt does."
    )


class OptimizerOverrides(Section):
    use_precision_aware_optimizer: bool = key(
        False, "Keep AdamW's moments in `exp_avg_dtype` and `exp_avg_sq_dtype`."
    )
    exp_avg_dtype: Literal["fp32", "bf16"] = key("fp32", "The precision of AdamW's first moment.")
    exp_avg_sq_dtype: Literal["fp32", "bf16"] = key(
        "fp32", "The precision of AdamW's second moment."
    )
    optimizer_cpu_offload: bool = key(
        False, "Keep AdamW's state in host memory, and step it there."
    )
    optimizer_offload_fraction: float = key(
        1.0,
        "The share of the parameters that `optimizer_cpu_offload` steps on the host.",
        ge=0,
        le=1,
    )

    @property
    def host_fraction(self) -> float:
        return self.optimizer_offload_fraction * self.optimizer_cpu_offload


class Optim(Section):
    lr: float = key(1e-6, "AdamW's peak learning rate.", ge=0)
    betas: tuple[Beta, Beta] = key((0.9, 0.999), "AdamW's decay rates.")
    eps: float = key(1e-8, "AdamW's epsilon.", gt=0)
    weight_decay: float = key(
        0.01, "AdamW's weight decay, for matrices but not norms or biases.", ge=0
    )
    clip_grad: float = key(1.0, "Limit on the gradient's global norm; 0 is none.", ge=0)
    lr_warmup_steps: int = key(
        -1,
        "Training steps of linear warm-up; -1 uses `lr_warmup_steps_ratio`.",
        ge=-1,
        le=MAX_COUNT,
    )
    lr_warmup_steps_ratio: float = key(0.0, "Warm-up as a share of `lr_decay_steps`.", ge=0, le=1)
    lr_warmup_init: float = key(0.0, "The learning rate that warm-up starts from.", ge=0)
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = key(
        "constant", "The learning rate's schedule after warm-up."
    )
    lr_decay_steps: int | None = key(
        None, "Steps until `min_lr`; null is the whole run.", ge=1, le=MAX_COUNT
    )
    min_lr: float = key(0.0, "The learning rate that decay ends at.", ge=0)
    min_lr_ratio: float | None = key(None, "`min_lr` as a share of `lr`.", ge=0, le=1)
    override_optimizer_config: OptimizerOverrides = section(OptimizerOverrides)


def _layout_as_text(stages: Any) -> Any:
    """Write a pipeline layout that lists each stage's layers by name in Megatron's letters."""
    if not (isinstance(stages, list) and all(isinstance(stage, list) for stage in stages)):
        return stages
    letters = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
    return "|".join("".join(letters.get(str(name), "?") for name in stage) for stage in stages)


class TransformerOverrides(Section):
    num_layers_in_first_pipeline_stage: int | None = key(
        None, "Layers in the first pipeline stage; null is an even share.", ge=1, le=MAX_RANKS
    )
    num_layers_in_last_pipeline_stage: int | None = key(
        None, "Layers in the last pipeline stage; null is an even share.", ge=1, le=MAX_RANKS
    )
    account_for_embedding_in_pipeline_split: bool = key(
        False, "Count the embedding as a layer of the first pipeline stage."
    )
    account_for_loss_in_pipeline_split: bool = key(
        False, "Count the output layer as a layer of the last pipeline stage."
    )
    pipeline_model_parallel_layout: Annotated[str | None, BeforeValidator(_layout_as_text)] = key(
        None, "Every stage's layers, in Megatron's notation or as its lists of names."
    )
    recompute_granularity: Literal["full", "selective"] | None = key(
        None, "`full` turns on that model's `enable_gradient_checkpointing`."
    )


class Parallel(Section):
    tensor_model_parallel_size: int = key(
        1, "Ranks that split each tensor (TP).", ge=1, le=MAX_RANKS
    )
    pipeline_model_parallel_size: int = key(1, "Pipeline stages (PP).", ge=1, le=MAX_RANKS)
    context_parallel_size: int = key(
        1, "Ranks that split the tokens of each micro-batch (CP).", ge=1, le=MAX_RANKS
    )
    virtual_pipeline_model_parallel_size: int = key(
        1, "Interleaved stages per rank.", ge=1, le=MAX_RANKS
    )
    expert_model_parallel_size: int = key(
        1, "Ranks that share out the experts (EP).", ge=1, le=MAX_RANKS
    )
    expert_tensor_parallel_size: int | None = key(
        None,
        "Ranks that split each expert's tensors; null is TP, or as much of it as EP leaves.",
        ge=1,
        le=MAX_RANKS,
    )
    sequence_parallel: bool = key(True, "Also split activations by token, where TP > 1.")
    override_transformer_config: TransformerOverrides = section(TransformerOverrides)
    param_offload: bool = key(False, "Keep the weights in host memory between their uses.")


class TrainedParallel(Parallel):
    optimizer_offload: bool = key(False, "Keep AdamW's state in host memory between updates.")
    overlap_grad_reduce: bool = key(False, "Reduce gradients during the backward pass.")
    overlap_param_gather: bool = key(False, "Gather updated weights during the next pass.")


class Fsdp(Section):
    fsdp_size: int = key(
        -1,
        "DP ranks that shard one copy of the model; -1, 0 or more than DP is all of them.",
        ge=-1,
        le=MAX_COUNT,
    )
    reshard_after_forward: bool = key(True, "Drop a layer's gathered weights after each use.")
    forward_prefetch: bool = key(False, "Gather the next layer before this one computes.")
    offload_policy: bool = key(False, "Turn on both `param_offload` and `optimizer_offload`.")
    reduce_dtype: Literal["fp32", "float32", "bf16", "bfloat16"] = key(
        "fp32", "Gradients are summed over the ranks in this precision."
    )


class MegatronLora(Section):
    rank: int = key(0, "`lora_rank`, as verl's Megatron backend spells it.", ge=0, le=MAX_LORA_RANK)
    alpha: float = key(32.0, "The adapters' product is scaled by this over `lora.rank`.", gt=0)
    type: Literal["lora", "canonical_lora", "vlm_lora"] = key(
        "lora",
        "Whether a fused matrix has one adapter, or one for each part; `vlm_lora` is `lora`.",
    )
    target_modules: Names = key(
        ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"], "The layers that get adapters."
    )
    exclude_modules: Names = key([], "Layers that get no adapter, though they are targets.")
    lora_A_init_method: Literal["xavier", "kaiming"] = key("xavier", "How A is drawn.")
    adapter_path: str | None = key(None, "A PEFT folder whose adapters training goes on from.")


class Model(Section):
    path: ModelPath = key("", "The actor's Hugging Face folder or id, or a checkpoint. Required.")
    dtype: Annotated[Literal["bfloat16", "float32"] | None, BeforeValidator(_expand_dtype_name)] = (
        key(None, "The precision of all models; null is bfloat16 on a GPU and float32 on a CPU.")
    )
    override_config: OverrideConfig = key(
        {}, "Values that replace those in the model's config.json."
    )
    trust_remote_code: bool = key(False, "Let the tokenizer run code from the model's folder.")
    custom_chat_template: str | None = key(
        None, "Jinja text, or a file of it, that replaces the tokenizer's chat template."
    )
    enable_gradient_checkpointing: bool = key(None, "Recompute each layer in the backward pass.")
    enable_activation_offload: bool = key(False, "Under FSDP, keep activations in host memory.")
    transformer_engine: bool | None = key(
        None,
        "Use Transformer Engine's linear layers; null uses them under Megatron if it is installed.",
    )
    fp8: bool = key(
        False,
        "Run the actor's and the reference's matrix products in FP8, with Transformer Engine.",
    )
    share_prompts: bool = key(True, "Compute a prompt or a turn that samples share only once.")
    load_vision_tower: bool | None = key(
        None,
        "Load the vision tower, so that the job can have images; null does, but in Qwen3.5 and "
        "Gemma 3 only if a data file has images.",
    )
    lora_rank: int = key(
        0,
        "Train LoRA adapters of this rank, and freeze the rest; 0 is off.",
        ge=0,
        le=MAX_LORA_RANK,
    )
    lora_alpha: float = key(16.0, "The adapters' product is scaled by this over `lora_rank`.", gt=0)
    target_modules: Names = key(["all-linear"], "The layers that get adapters.")
    exclude_modules: Names = key([], "Layers that get no adapter, though they are targets.")
    target_parameters: Names = key([], "Routed experts' matrices that get adapters besides those.")
    lora_adapter_path: str | None = key(None, "A PEFT folder whose adapters training goes on from.")
    lora: MegatronLora = section(MegatronLora)


class Trained(Section):
    """The keys that the actor and the critic have in common."""

    ppo_mini_batch_size: int = key(
        None, "Prompts per update, over all ranks.", ge=1, le=MAX_PROMPTS
    )
    ppo_epochs: int = key(1, "Passes over a step's responses.", ge=1, le=10_000)
    shuffle: bool = key(False, "Draw new mini-batches in each PPO epoch.")
    use_dynamic_bsz: bool = key(None, "Size micro-batches by tokens, not by sequences.")
    ppo_max_token_len_per_gpu: int = key(
        16384, "Tokens per training micro-batch.", ge=1, le=MAX_COUNT
    )
    ppo_micro_batch_size_per_gpu: int | None = key(
        None,
        "Sequences per training micro-batch, without `use_dynamic_bsz`.",
        ge=1,
        le=MAX_RESPONSES,
    )
    ppo_micro_batch_size: int | None = key(
        None, "Sequences per training micro-batch, summed over DP ranks.", ge=1, le=MAX_RESPONSES
    )
    loss_agg_mode: Aggregation = key(
        "token-mean", "How per-token losses are reduced to one number."
    )
    loss_scale_factor: float | None = key(
        None, "The divisor of `seq-mean-token-sum-norm`; null is the response limit.", gt=0
    )
    freeze_vision_tower: bool = key(False, "Do not train the vision tower or its projection.")
    optim: Optim = section(Optim)
    megatron: TrainedParallel = section(TrainedParallel)
    strategy: Strategy = key(None, STRATEGY)
    fsdp_config: Fsdp = section(Fsdp)


class PolicyLoss(Section):
    loss_mode: str = key(
        "vanilla",
        "A [policy loss](algorithms.md#losses-actorpolicy_lossloss_mode) or an import path.",
    )


class RouterReplay(Section):
    mode: Literal["disabled", "R2", "R3"] = key(
        "disabled",
        "`R3` trains each token with the experts that generation chose for it; `R2` runs as `R3`.",
    )


class Checkpoint(Section):
    async_save: bool = key(
        False, "Copy a checkpoint to host memory, and write it while training goes on."
    )


class Actor(Trained):
    checkpoint: Checkpoint = section(Checkpoint)
    router_replay: RouterReplay = section(RouterReplay)
    policy_loss: PolicyLoss = section(PolicyLoss)
    clip_ratio: float = key(0.2, "The default of `clip_ratio_low` and `clip_ratio_high`.", ge=0)
    clip_ratio_low: float = key(
        None, "The importance ratio is clipped below at 1 minus this.", ge=0
    )
    clip_ratio_high: float = key(
        None, "The importance ratio is clipped above at 1 plus this.", ge=0
    )
    clip_ratio_c: float = key(3.0, "The dual clip's bound, or the largest ratio in DPPO.", gt=1)
    tau_pos: float = key(1.0, "The temperature of SAPO's gate for positive advantages.", gt=0)
    tau_neg: float = key(1.05, "The temperature of SAPO's gate for negative advantages.", gt=0)
    entropy_coeff: float = key(0.0, "Weight of the entropy bonus.")
    entropy_from_logits_with_chunking: bool = key(
        True, "Compute logits for at most 8,192 tokens at a time."
    )
    skip_zero_advantages: bool = key(
        True, "Skip responses whose advantage is 0, if no KL or entropy term needs them."
    )
    use_kl_loss: bool = key(False, "Add the KL from the reference model to the loss.")
    kl_loss_coef: float = key(0.001, "Weight of the KL term in the loss.", ge=0)
    kl_loss_type: KlKind = key("low_var_kl", "The estimator of the KL term in the loss.")


class LogProbPass(Section):
    log_prob_use_dynamic_bsz: bool = key(None, "Size log-prob micro-batches by tokens.")
    log_prob_max_token_len_per_gpu: int = key(
        None, "Tokens per log-prob micro-batch.", ge=1, le=MAX_COUNT
    )
    log_prob_micro_batch_size_per_gpu: int | None = key(
        None,
        "Sequences per log-prob micro-batch, without `log_prob_use_dynamic_bsz`.",
        ge=1,
        le=MAX_RESPONSES,
    )
    log_prob_micro_batch_size: int | None = key(
        None, "Sequences per log-prob micro-batch, summed over DP ranks.", ge=1, le=MAX_RESPONSES
    )


class Ref(LogProbPass):
    entropy_from_logits_with_chunking: bool = key(
        True, "Compute logits for at most 8,192 tokens at a time."
    )
    megatron: Parallel = section(Parallel)
    strategy: Strategy = key(None, STRATEGY)
    fsdp_config: Fsdp = section(Fsdp)


class Sampling(Section):
    n: int = key(1, "Responses per prompt.", ge=1, le=MAX_GROUP_SIZE)
    temperature: float = key(1.0, "Divides the logits.", ge=0)
    top_p: float = key(1.0, "Nucleus sampling; 1 is off.", gt=0, le=1)
    top_k: int = key(-1, "Top-k sampling; -1 is off.", ge=-1, le=2**31 - 1)


class ValidationSampling(Sampling):
    temperature: float = key(0.0, "The sampling temperature in validation; 0 is greedy.", ge=0)
    do_sample: bool = key(None, "Sample in validation; false is greedy, whatever the temperature.")


class EngineKwargs(Section):
    vllm: Annotated[dict[str, Any], AfterValidator(with_whole_cache_bytes)] = key(
        {}, "Further arguments for vLLM's `EngineArgs`."
    )


class MultiTurn(Section):
    tool_config_path: str | None = key(None, "A YAML file that lists tools, as in verl.")
    function_tool_path: str | None = key(None, "A Python file of functions under `@function_tool`.")
    mcp_config_path: str | None = key(None, "A JSON file that lists `mcpServers`.")
    format: str = key(
        "auto", "[How the model writes a call](models.md#chat-formats); `auto` asks the template."
    )
    max_assistant_turns: int | None = key(
        None, "The model's turns in an episode; null is no limit.", ge=0, le=MAX_COUNT
    )
    max_user_turns: int | None = key(
        None, "Rounds of replies in an episode; null is no limit.", ge=0, le=MAX_COUNT
    )
    max_parallel_calls: int | None = key(
        None,
        "Calls that are run from one turn; the rest get an error as their reply. Null is no limit.",
        ge=1,
        le=MAX_COUNT,
    )
    max_tool_response_length: int | None = key(
        None,
        "A tool's reply is cut to this many characters; null cuts it only to fit the episode.",
        ge=1,
        le=MAX_TOKENS,
    )
    tool_response_truncate_side: Literal["left", "right", "middle"] = key(
        "middle", "The part of a long reply that is cut out."
    )
    tool_timeout: float = key(300.0, "Seconds after which a tool's call is ended.", gt=0, le=1e7)
    max_concurrent_calls: int = key(
        256, "Tool calls at once in each generation replica.", ge=1, le=MAX_PROMPTS
    )

    @property
    def has_tools(self) -> bool:
        return bool(self.tool_config_path or self.function_tool_path or self.mcp_config_path)


REASONING_GYM = "reasoning_gym"


class EnvironmentEntry(Section):
    type: str
    kwargs: dict[str, Any] = {}


class Agent(Section):
    default_agent_loop: str | None = key(
        "single_turn_agent", "The loop of rows without an `agent_name`, such as `tool_agent`."
    )
    agent_loop_config_path: str | None = key(None, "A YAML file that lists loops of your own.")
    function: str | None = key(
        None, "`FILE.py:NAME`: an agent that calls the endpoint. It is then the default loop."
    )
    function_workers: int = key(
        0,
        "[Processes](endpoints.md#many-short-turns) for that function, in each generation replica. "
        "With 0, it runs in the replica's first rank.",
        ge=0,
        le=256,
    )
    environment: str | None = key(
        None,
        "`FILE.py:CLASS`, `reasoning_gym`, `openenv` or `verifiers`: the "
        "[environment](environments.md) of rows without an `agent_name`.",
    )
    environment_kwargs: dict[str, Any] = key({}, "Arguments for that class or adapter.")
    environments: dict[str, EnvironmentEntry] = key(
        {}, "`NAME.type` and `NAME.kwargs` of each environment, to mix several."
    )
    max_environments: int = key(
        256,
        "Episodes at once in each environment, in each generation replica.",
        ge=1,
        le=MAX_PROMPTS,
    )
    close_timeout: float = key(30.0, "Seconds for an environment to close.", gt=0, le=1e7)
    train_tasks: int = key(
        10_000, "The most training rows that an environment generates.", ge=1, le=MAX_PROMPTS
    )
    val_tasks: int = key(
        256, "The most held-out rows that an environment generates.", ge=1, le=MAX_PROMPTS
    )
    timeout: float = key(
        1800.0, "Seconds that an agent's own code may take between turns.", gt=0, le=1e7
    )
    on_failure: Literal["skip", "zero", "stop"] = key(
        "skip", "An episode whose agent raises or times out is left out, scores 0, or ends the run."
    )

    @property
    def has_instances(self) -> bool:
        """Whether any environment keeps a state for each episode, as all but reasoning-gym do."""
        types = {self.environment, *(each.type for each in self.environments.values())}
        return bool(types - {None, REASONING_GYM})


class Rollout(Sampling, LogProbPass):
    name: Literal["vllm"] = key("vllm", "The generation engine.")
    temperature: float = key(1.0, "Divides the logits, in generation and in training.", gt=0)
    seed: int = key(None, "Seeds the sampling.", ge=0, le=MAX_SEED)
    ignore_eos: bool = key(False, "Always generate up to the response limit.")
    stop: StopStrings = key([], "A turn ends with the token that completes one of these strings.")
    stop_token_ids: TokenIds = key([], "Tokens that end a turn, besides the model's own.")
    val_kwargs: ValidationSampling = section(ValidationSampling)
    multi_turn: MultiTurn = section(MultiTurn)
    agent: Agent = section(Agent)
    tensor_model_parallel_size: int = key(1, "Ranks per generation replica.", ge=1, le=MAX_RANKS)
    expert_parallel_size: int = key(
        1,
        "1 splits each expert by TP; TP or a multiple of it gives each rank whole experts.",
        ge=1,
        le=MAX_RANKS,
    )
    data_parallel_size: int = key(
        None, "Replicas that share out the experts, and attend each alone.", ge=1, le=MAX_RANKS
    )
    gpu_memory_utilization: float = key(
        0.5, "The largest share of a GPU for generation's weights and KV cache.", gt=0, le=1
    )
    max_num_batched_tokens: int = key(8192, "Tokens per vLLM step.", ge=1, le=MAX_TOKENS)
    max_num_seqs: int | None = key(
        None,
        "Sequences at once per replica; null is its share of the batch, up to 1,024.",
        ge=1,
        le=MAX_PROMPTS,
    )
    max_model_len: int = key(
        None,
        "The most tokens of a prompt and its response together.",
        ge=2,
        le=MAX_TOKENS,
    )
    enable_chunked_prefill: bool = key(True, "Split long prompts over several vLLM steps.")
    enable_prefix_caching: bool = key(True, "Share the KV cache of equal prefixes.")
    decode_steps: int = key(
        16,
        "Decode steps per pass of vLLM's scheduler. Fewer waste less on short responses.",
        ge=1,
        le=16,
    )
    fused_decode: bool = key(
        True,
        "Decode with hybrid3d's kernels [where they apply](performance.md#decoding). "
        "False keeps vLLM's.",
    )
    speculative_tokens: int = key(
        7,
        "The most tokens to draft for a response in one pass, from text that has been seen. "
        "The samples stay the same. [Some jobs](performance.md#drafts) get none, "
        "and CPUs get them only if this is set.",
        ge=0,
        le=7,
    )
    kv_cache_dtype: Literal["auto", "fp8"] = key(
        "auto",
        "`fp8` halves the KV cache, and makes samples [slightly off-policy]"
        "(performance.md#an-fp8-kv-cache). It is refused without hybrid3d's decode step.",
    )
    disable_log_stats: bool = key(True, "False adds vLLM's own counters to the metrics.")
    enforce_eager: bool = key(False, "Use no CUDA graphs.")
    logprob_tolerance: float | None = key(
        None,
        "Stop if vLLM's and the trainer's log-probs differ by more than this on average; "
        "null is 0.01 in float32, 0.25 in bfloat16 and 1 with FP8.",
        gt=0,
    )
    engine_kwargs: EngineKwargs = section(EngineKwargs)

    @property
    def prefill_tokens(self) -> int:
        """The tokens per vLLM step. Without chunked prefill, a step must hold any sequence."""
        whole = 0 if self.enable_chunked_prefill else self.max_model_len
        return max(self.max_num_batched_tokens, whole)

    @property
    def asks_for_drafts(self) -> bool:
        """Whether the user has turned drafts on, and has not just left them at their default."""
        return "speculative_tokens" in self.model_fields_set and self.speculative_tokens > 0

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype == "fp8"

    def cache_item_bytes(self, model_item_bytes: int) -> int:
        """Return the bytes of one number in the KV cache, given those of one in the model."""
        return 1 if self.fp8_cache else model_item_bytes

    @property
    def has_agents(self) -> bool:
        agent = self.agent
        named = agent.default_agent_loop not in (None, "single_turn_agent")
        has_code = agent.agent_loop_config_path or agent.function or agent.has_instances
        return bool(named or has_code or self.multi_turn.has_tools)


class ActorRolloutRef(Section):
    strategy: Strategy = key("megatron", "The default training strategy of every model.")
    model: Model = section(Model)
    actor: Actor = section(Actor)
    ref: Ref = section(Ref)
    rollout: Rollout = section(Rollout)
    nccl_timeout: int = key(
        1800, "Seconds without progress after which a rank gives up.", ge=1, le=10**8
    )


class CriticModel(Section):
    path: ModelPath = key(None, "A causal or classification model with the actor's vocabulary.")
    override_config: OverrideConfig = key(
        {}, "Values that replace those in the model's config.json."
    )
    enable_gradient_checkpointing: bool = key(None, "Recompute each layer in the backward pass.")
    enable_activation_offload: bool = key(None, "Under FSDP, keep activations in host memory.")


class CriticOptim(Optim):
    lr: float = key(1e-5, "AdamW's peak learning rate.", ge=0)


class Critic(Trained):
    enable: bool = key(None, "Train a critic.")
    model: CriticModel = section(CriticModel)
    optim: CriticOptim = section(CriticOptim)
    forward_max_token_len_per_gpu: int = key(
        None, "Tokens per micro-batch when computing values.", ge=1, le=MAX_COUNT
    )
    forward_micro_batch_size_per_gpu: int | None = key(
        None,
        "Sequences per micro-batch when computing values, without `use_dynamic_bsz`.",
        ge=1,
        le=MAX_RESPONSES,
    )
    forward_micro_batch_size: int | None = key(
        None,
        "Sequences per micro-batch when computing values, summed over DP ranks.",
        ge=1,
        le=MAX_RESPONSES,
    )
    cliprange_value: float = key(0.5, "How far an update may move a value unclipped.", ge=0)


class KlControl(Section):
    type: Literal["fixed", "adaptive"] = key(
        "fixed", "Whether `kl_coef` stays fixed or adapts to `target_kl`."
    )
    kl_coef: float = key(0.001, "Weight of the KL in the reward, at the start.", ge=0)
    target_kl: float = key(0.1, "The KL that the adaptive controller aims for.", gt=0)
    horizon: int = key(
        10000, "The adaptive KL controller's time constant, in sequences.", ge=1, le=MAX_COUNT
    )


class FilterGroups(Section):
    enable: bool = key(False, "Replace groups whose responses all score the same (DAPO).")
    metric: str = key(
        "acc", "What groups are filtered by: a key that the scorer returns, or `seq_reward`."
    )
    max_num_gen_batches: int = key(
        0, "Fail after this many rounds of generation in a step; 0 is no limit.", le=MAX_COUNT
    )


def read_bounds(text: str) -> tuple[float, float]:
    """Read `UPPER` or `LOWER_UPPER`. Without a lower bound, that is 0."""
    *lower, upper = map(float, text.split("_"))
    if len(lower) > 1 or not all(0 < bound <= upper < math.inf for bound in (*lower, upper)):
        raise ValueError("Input should be a positive number, or LOWER_UPPER in that order")
    return sum(lower), upper


def _number_or_bounds(value: Any) -> float | str:
    if re.fullmatch(r"\d{1,3}(_\d{3})+", str(value)):  # These underscores part thousands.
        value = float(value)
    lower, upper = read_bounds(str(value))
    return str(value) if lower else upper


class RolloutCorrection(Section):
    rollout_is: Literal["token", "sequence"] | None = key(
        None, "Weight the loss by the ratio of the trainer's probability to vLLM's."
    )
    rollout_is_threshold: Annotated[float | str, BeforeValidator(_number_or_bounds)] = key(
        2.0, "The largest importance weight. With `LOWER_UPPER`, weights outside those become 0."
    )
    rollout_rs: str | None = key(
        None, "Rules that reject tokens or responses, such as `seq_mean_k3`."
    )
    rollout_rs_threshold: str | None = key(None, "The bound of all those rules, or of each.")
    bypass_mode: bool = key(None, "Take vLLM's log-probs as the old ones, which saves a pass.")
    loss_type: Literal["ppo_clip", "reinforce"] = key(
        "ppo_clip", "In bypass mode, the usual loss, or REINFORCE with importance weights."
    )
    rollout_is_batch_normalize: bool = key(False, "Scale the importance weights to a mean of 1.")

    @property
    def weights_the_loss(self) -> bool:
        """Whether the loss gets importance weights. In bypass mode, PPO's ratio already is one."""
        return bool(self.rollout_is) and not (self.bypass_mode and self.loss_type == "ppo_clip")


class Algorithm(Section):
    adv_estimator: str = key(
        "gae",
        "An [advantage estimator](algorithms.md#estimators-algorithmadv_estimator) or an import "
        "path.",
    )
    gamma: float = key(1.0, "The discount per token.", ge=0, le=1)
    lam: float = key(1.0, "GAE's lambda.", ge=0, le=1)
    norm_adv_by_std_in_grpo: bool = key(
        True, "Divide GRPO's advantage by its group's standard deviation; false is Dr.GRPO."
    )
    gdpo_reward_keys: Names = key([], "The reward's components, which GDPO normalises one by one.")
    gdpo_reward_weights: list[float] = key(
        [], "The weight of each of GDPO's components; [] is 1 each."
    )
    use_kl_in_reward: bool = key(False, "Penalise the reward by the KL from the reference model.")
    kl_penalty: KlKind = key("kl", "The estimator of the KL penalty in the reward.")
    kl_ctrl: KlControl = section(KlControl)
    filter_groups: FilterGroups = section(FilterGroups)
    rollout_correction: RolloutCorrection = section(RolloutCorrection)


class RewardFunction(Section):
    path: str | None = key(
        None, "The reward function's Python file or `pkg://module`; null is the built-in scorers."
    )
    name: str = key("compute_score", "The name of the reward function in its file or module.")
    reward_kwargs: dict[str, Any] = key({}, "Further keyword arguments for the reward function.")


BUILT_IN_REWARD = "pkg://hybrid3d.rewards", "compute_score"


class ListedFunction(Section):
    path: str = Field(min_length=1)
    name: str | None = None  # Without it, the function has the name that it is listed under.
    weight: float = 1.0
    reward_kwargs: dict[str, Any] = {}

    @property
    def is_built_in(self) -> bool:
        return (self.path, self.name) == BUILT_IN_REWARD


class RewardManager(Section):
    name: Literal["naive", "dapo", "gdpo", "remote", "prime", "batch"] = key(
        "naive", "`batch` calls the reward function once, with lists; `prime` calls it by position."
    )


class OverlongBuffer(Section):
    enable: bool = key(False, "Penalise responses that come close to the limit (DAPO).")
    len: int = key(
        0,
        "The overlong penalty starts this many tokens before the response limit.",
        ge=0,
        le=MAX_TOKENS,
    )
    penalty_factor: float = key(1.0, "The overlong penalty at the response limit.", ge=0)
    log: bool = key(False, "Record the overlong penalty with each sample.")


class RewardKwargs(Section):
    overlong_buffer_cfg: OverlongBuffer = section(OverlongBuffer)
    max_resp_len: int = key(
        None, "The limit for the overlong penalty, in tokens.", ge=1, le=MAX_TOKENS
    )


class RewardModel(Section):
    enable: bool = key(False, "Score responses with a learned model.")
    model_path: ModelPath = key("", "A sequence-classification folder or id, with one label.")
    trust_remote_code: bool = key(
        False, "Let the reward model's tokenizer run code from its folder."
    )
    rule_weight: float = key(
        None, "Weight of the reward function's score, which is added to the model's; 0 skips it."
    )
    max_length: int | None = key(
        None,
        "The reward model reads a chat's last so many tokens; null is its position limit.",
        ge=1,
        le=MAX_TOKENS,
    )
    forward_max_token_len_per_gpu: int = key(
        None, "Tokens per micro-batch of the reward model.", ge=1, le=MAX_COUNT
    )
    micro_batch_size_per_gpu: int | None = key(
        None,
        "Sequences per micro-batch of the reward model, without `use_dynamic_bsz`.",
        ge=1,
        le=MAX_RESPONSES,
    )
    micro_batch_size: int | None = key(
        None,
        "Sequences per micro-batch of the reward model, summed over DP ranks.",
        ge=1,
        le=MAX_RESPONSES,
    )
    use_dynamic_bsz: bool = key(None, "Size micro-batches by tokens, not by sequences.")
    megatron: Parallel = section(Parallel)
    strategy: Strategy = key(None, STRATEGY)
    fsdp_config: Fsdp = section(Fsdp)


class Reward(Section):
    custom_reward_function: RewardFunction = section(RewardFunction)
    functions: dict[str, ListedFunction] = key(
        {}, "Rewards to add up: `NAME.path`, and any `.name`, `.weight` and `.reward_kwargs`."
    )
    reward_manager: RewardManager = section(RewardManager)
    reward_kwargs: RewardKwargs = section(RewardKwargs)
    reward_model: RewardModel = section(RewardModel)
    num_workers: int | None = key(
        None,
        "Scoring processes per rank; null is its share of the cores, from 2 to 8.",
        ge=1,
        le=MAX_PROCESSES,
    )
    max_concurrent: int | None = key(
        None,
        "The most reward calls at once, over all ranks; null leaves only the workers' limits.",
        ge=1,
        le=MAX_COUNT,
    )
    timeout: float = key(
        300.0, "Seconds that the reward function may take per response.", gt=0, le=2_000_000
    )
    on_timeout: Literal["skip", "zero", "stop"] = key(
        "skip",
        "When a reward times out: leave the response out of training, score it 0, or end the run.",
    )
    retries: int = key(
        5,
        "How often a call is made again, with back-off, if it raises, returns no number or dies.",
        ge=0,
        le=1000,
    )
    on_error: Literal["stop", "skip", "zero"] = key(
        "stop",
        "If the retries fail too: end the run, leave the response out of training, or score it 0.",
    )

    @property
    def has_own_function(self) -> bool:
        return bool(self.custom_reward_function.path or self.functions)

    @property
    def uses_built_in(self) -> bool:
        """Whether the built-in scorers score each row, alone or among the listed functions."""
        listed = any(each.is_built_in for each in self.functions.values())
        return listed or not self.has_own_function


class TeacherModel(Section):
    key: str | None = None
    model_path: ModelPath | None = None


class DistillationLoss(Section):
    loss_mode: Literal["k1", "kl", "abs", "k2", "mse", "k3", "low_var_kl", "forward_kl_topk"] = key(
        "k3", "An estimator of the KL from the teacher, or the forward KL over its top k."
    )
    topk: int = key(32, "The teacher's likeliest tokens in `forward_kl_topk`.", ge=1, le=MAX_TOP_K)
    log_prob_min_clamp: float | None = key(None, "A floor for the top-k log-probs.", lt=0)
    loss_max_clamp: float | None = key(None, "Bounds each token's value on both sides.", gt=0)
    use_policy_gradient: bool = key(False, "Use minus each token's value as its advantage.")
    policy_loss_mode: Literal["vanilla"] = key("vanilla", "The loss of those advantages.")
    clip_ratio: float = key(0.2, "The default of that loss's two clip ratios.", ge=0)
    clip_ratio_low: float = key(None, "That loss clips the ratio below at 1 minus this.", ge=0)
    clip_ratio_high: float = key(None, "That loss clips the ratio above at 1 plus this.", ge=0)
    use_task_rewards: bool = key(True, "Add this loss to the usual one; false trains on it alone.")
    distillation_loss_coef: float = key(1.0, "Its weight beside the usual loss.", ge=0)


class Distillation(Section):
    enabled: bool = key(False, "Train the actor towards teachers, on its own responses.")
    teacher_models: dict[str, TeacherModel] = key(
        {}, "`NAME.model_path` of each teacher and, if there are several, its `NAME.key`."
    )
    teacher_key: str = key("data_source", "The column that equals the `key` of a row's teacher.")
    distillation_loss: DistillationLoss = section(DistillationLoss)
    teacher: Ref = section(Ref)

    @property
    def teachers(self) -> dict[str, TeacherModel]:
        """The teachers that are in use, by the name of their role."""
        named = self.teacher_models.items() if self.enabled else ()
        return {f"teacher:{name}": each for name, each in named if each.model_path}

    @property
    def top_k(self) -> int:
        """The number of a teacher's likeliest tokens that the loss needs at each position."""
        loss = self.distillation_loss
        return loss.topk * (self.enabled and loss.loss_mode == "forward_kl_topk")


class Dpo(Section):
    beta: float = key(
        0.1, "In DPO, scales the rewards; a higher one keeps closer to the reference.", gt=0
    )
    loss_type: Literal["sigmoid", "ipo", "simpo"] = key(
        "sigmoid", "The [loss over pairs](post-training.md#dpo); `simpo` needs no reference."
    )
    simpo_gamma: float = key(0.5, "The margin that `simpo` asks of a chosen answer's reward.", ge=0)


class ColocateAsync(Section):
    num_warmup_batches: float = key(
        1.0, "Batches of prompts in flight beyond a step's own; may be a fraction.", ge=0, le=64
    )


class OffPolicySampler(Section):
    max_off_policy_threshold: int | None = key(
        4,
        "The most steps from a group's first token to its update, both counted; null is no limit.",
        ge=1,
        le=MAX_COUNT,
    )
    max_off_policy_strategy: Literal["wait", "drop"] = key(
        "wait", "Whether a step waits for a group at that limit, or drops it for a new prompt."
    )


class TrainerV1(Section):
    trainer_mode: Literal["sync", "colocate_async"] = key(
        "sync", "`colocate_async` turns on partial rollouts: long responses span several steps."
    )
    colocate_async: ColocateAsync = section(ColocateAsync)
    sampler: OffPolicySampler = section(OffPolicySampler)


class Trainer(Section):
    v1: TrainerV1 = section(TrainerV1)
    nnodes: int | None = key(
        None, "The number of nodes, which is checked against the launcher's.", ge=1, le=MAX_RANKS
    )
    n_gpus_per_node: int | None = key(
        None, "Ranks per node; null is one per GPU, or one without GPUs.", ge=1, le=MAX_PROCESSES
    )
    device: str | None = key(
        None, "`cuda` refuses to run without GPUs, and `cpu` uses none; null uses any there are."
    )
    total_epochs: int = key(30, "Passes over the prompts.", ge=1, le=MAX_COUNT)
    total_training_steps: int | None = key(
        None, "Stop after this many steps at most.", ge=1, le=MAX_COUNT
    )
    critic_warmup: int = key(0, "Before this step, only the critic is updated.", ge=0, le=MAX_COUNT)
    val_before_train: bool = key(True, "Validate before the first step.")
    val_only: bool = key(False, "Validate once and exit, without training.")
    test_freq: int = key(
        -1, "Validate every so many steps and at the end; -1 is never.", ge=-1, le=MAX_COUNT
    )
    save_freq: int | None = key(
        None,
        "Save every so many steps and at the end; null is every 30 minutes, and -1 is never.",
        ge=-1,
        le=MAX_COUNT,
    )
    max_actor_ckpt_to_keep: int | None = key(
        None,
        "Keep this many of the latest checkpoints, and the best. 0 is all, and null is all but "
        "older timed saves.",
        ge=0,
        le=MAX_COUNT,
    )
    resume_mode: Literal["auto", "resume_path", "disable"] = key(
        "auto",
        "Resume from the output folder's latest checkpoint, from `resume_from_path`, or "
        "not at all.",
    )
    resume_from_path: str | None = key(None, "The `global_step_N` folder to resume from.")
    project_name: str = key(
        "hybrid3d", "The project's name, which is part of the default output folder."
    )
    experiment_name: str = key("run", "The run's name, which is part of the default output folder.")
    default_local_dir: str = key(None, "The output folder.")
    logger: Names = key(
        ["console", "tensorboard"],
        "Any of `console`, `tensorboard`, `wandb`, `mlflow` and `swanlab`; "
        "`metrics.jsonl` is always written.",
    )
    log_val_generations: int = key(
        0, "Send this many responses of each validation to the loggers.", ge=0, le=MAX_COUNT
    )
    keep_samples: bool = key(
        True, "Keep a few groups of each step and validation for `hybrid3d report`."
    )
    rollout_data_dir: str | None = key(None, "A folder to write each step's samples to.")
    validation_data_dir: str | None = key(None, "A folder to write each validation's samples to.")


class Config(Section):
    data: Data = section(Data)
    actor_rollout_ref: ActorRolloutRef = section(ActorRolloutRef)
    critic: Critic = section(Critic)
    algorithm: Algorithm = section(Algorithm)
    reward: Reward = section(Reward)
    distillation: Distillation = section(Distillation)
    dpo: Dpo = section(Dpo)
    trainer: Trainer = section(Trainer)

    @cached_property
    def command(self) -> str:
        """The `hybrid3d` command whose models and rows the job has."""
        return "train"

    @cached_property
    def has_own_loop(self) -> bool:
        """Whether a user's program runs the job, which may then bring its own data."""
        return False

    @cached_property
    def resumes_frozen_experts(self) -> bool:
        """Whether the run goes on from a LoRA checkpoint with no adapters on routed experts."""
        return False

    @property
    def generates(self) -> bool:
        """Whether the job samples its own responses, and so starts vLLM."""
        return self.command in ("train", "eval")

    @cached_property
    def spelt(self) -> dict[str, str]:
        """Map each key that is set to the name under which the user has written it."""
        return {}

    @cached_property
    def references(self) -> dict[str, Any]:
        """Map each key that has a secret from the environment to its value with `${oc.env:...}`."""
        return {}

    @property
    def model(self) -> Model:
        return self.actor_rollout_ref.model

    @property
    def actor(self) -> Actor:
        return self.actor_rollout_ref.actor

    @property
    def rollout(self) -> Rollout:
        return self.actor_rollout_ref.rollout

    @property
    def partial_rollouts(self) -> bool:
        return self.trainer.v1.trainer_mode == "colocate_async"

    @property
    def policy_loss(self) -> str:
        """The name of the policy loss in use. Bypass mode's REINFORCE is the loss of GPG."""
        correction = self.algorithm.rollout_correction
        reinforces = correction.bypass_mode and correction.loss_type == "reinforce"
        return "gpg" if reinforces else self.actor.policy_loss.loss_mode

    @property
    def draw_size_key(self) -> str:
        """The key under `data` that says how many prompts are drawn at a time."""
        in_rounds = self.algorithm.filter_groups.enable and not self.partial_rollouts
        return "gen_batch_size" if in_rounds else "train_batch_size"

    @property
    def has_pairs(self) -> bool:
        """Whether each row is a chosen and a rejected answer, which share a micro-batch."""
        return self.command in ("dpo", "rm")

    @property
    def needs_reference(self) -> bool:
        if self.command == "dpo":
            return self.dpo.loss_type != "simpo"
        return self.uses_rewards and (self.actor.use_kl_loss or self.algorithm.use_kl_in_reward)

    @property
    def uses_rewards(self) -> bool:
        """Whether the job has a loss from rewards, and so advantages. Only RL can have one."""
        if self.command != "train":
            return False
        return not self.distillation.enabled or self.distillation.distillation_loss.use_task_rewards

    @property
    def adapter_folder(self) -> Path | None:
        """The PEFT folder that the actor's adapters start from, if there is one."""
        model = self.model
        megatron = self.lora_spelling == "megatron"
        path = model.lora.adapter_path if megatron else model.lora_adapter_path
        return Path(path).expanduser() if path else None

    @property
    def lora_spelling(self) -> Literal["megatron", "fsdp"] | None:
        """Which of verl's two sets of LoRA keys is on. If both are, the strategy decides."""
        model = self.model
        megatron, fsdp = model.lora.rank or model.lora.adapter_path, model.lora_rank
        if (fsdp or model.lora_adapter_path) and not (
            megatron and self.actor.strategy == "megatron"
        ):
            return "fsdp"
        return "megatron" if megatron else None

    @property
    def model_len_cuts_responses(self) -> bool:
        """Whether `max_model_len` may end a response before `max_response_length` does."""
        data = self.data
        return self.rollout.max_model_len < data.max_prompt_length + data.max_response_length

    @property
    def needs_rule_reward(self) -> bool:
        if not (self.uses_rewards or self.data.val_files or self.reward.has_own_function):
            return False
        return not self.reward.reward_model.enable or self.reward.reward_model.rule_weight != 0


def leaves(kind: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """Return the pydantic field of each dotted key under a section."""
    found: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        inner = field.annotation
        if isinstance(inner, type) and issubclass(inner, Section):
            found |= leaves(inner, f"{prefix}{name}.")
        else:
            found[prefix + name] = field
    return found
