"""Makes a new engine ready to decode: chooses its step, compiles its kernels, captures graphs."""

import logging
from typing import Any

from torch import Tensor
from vllm import SamplingParams
from vllm.inputs import tokens_input

from hybrid3d.job.decoding import pass_widths, why_config_keeps_vllms_step
from hybrid3d.kernels.compilation import compiling_in_parallel
from hybrid3d.kernels.decode.fp8 import Fp8Format
from hybrid3d.models.vision import is_tower
from hybrid3d.rollout.drafts import Drafter, DraftPolicy
from hybrid3d.rollout.vllm.fused_decode import FusedDecode, Shape
from hybrid3d.rollout.vllm.images import ImageInputs
from hybrid3d.rollout.vllm.internals import Internals
from hybrid3d.rollout.vllm.memory import Memory
from hybrid3d.rollout.vllm.models import fuse_zero_centered_norms
from hybrid3d.rollout.vllm.settings import Settings, graph_sizes

log = logging.getLogger(__name__)

PROMPT_TOKENS = 100  # Gated DeltaNet's kernels need more than one chunk of 64 to be tuned.


def prepare_to_decode(
    engine: Any,
    internals: Internals,
    settings: Settings,
    memory: Memory,
    fp8_formats: list[Fp8Format],
    images: ImageInputs | None,
) -> None:
    """Install our decode step if it applies, log which one runs, and warm it up. A collective."""
    fused = None
    if reason := settings.why_vllm_decodes:
        log.info(f"{'decode step':<14}vLLM's, because {reason}")
        if settings.config.speculative_tokens:
            log.warning("rollout.speculative_tokens has no effect: vLLM's step makes no drafts")
    else:
        log.info(f"{'decode step':<14}hybrid3d's, because it has kernels for all of these layers")
        model = settings.actor.model
        shifts = images.rope_shifts if images else None
        fused = FusedDecode(internals.runner, model, memory, _shapes(settings), fp8_formats, shifts)
        internals.worker.fused_burst = fused.run
    if images:
        images.extend_rope_table()
    if settings.world.device.type == "cuda":
        _warm_up(engine, internals, settings, fused)
    if fused and settings.config.speculative_tokens:
        internals.scheduler.drafter = _drafter(settings, memory.weights)


def _shapes(settings: Settings) -> list[Shape]:
    """List the batches that our decode step gets a CUDA graph for."""
    shapes = []
    for width in pass_widths(settings.config.speculative_tokens):
        most_requests = min(settings.max_sequences, settings.max_rows // width)
        shapes += [Shape(requests, width) for requests in graph_sizes(most_requests)]
    return shapes


def _drafter(settings: Settings, weights: dict[str, Tensor]) -> Drafter:
    cached_per_token = settings.actor.model.cached_per_token(settings.layout.tp)
    policy = DraftPolicy(
        pass_widths(settings.config.speculative_tokens),
        weights=sum(weight.numel() for name, weight in weights.items() if not is_tower(name)),
        cached_per_token=cached_per_token * settings.cache_item_bytes / settings.dtype.itemsize,
        device=settings.world.device.type,
    )
    return Drafter(policy, settings.max_rows)


def _warm_up(
    engine: Any, internals: Internals, settings: Settings, fused: FusedDecode | None
) -> None:
    if not why_config_keeps_vllms_step(settings.config):
        fuse_zero_centered_norms(internals.model)
    step = fused or internals
    with compiling_in_parallel():
        step.run_each_size()
    step.capture_graphs()
    _answer_one_prompt(engine, internals)


def _answer_one_prompt(engine: Any, internals: Internals) -> None:
    """Run a prefill and a decode step, and leave no trace of them."""
    length = max(1, min(PROMPT_TOKENS, internals.runner.max_model_len - 2))
    sampling = SamplingParams(max_tokens=2, ignore_eos=True, detokenize=False)
    engine.add_request("warm-up", tokens_input([0] * length), sampling)
    while internals.busy():
        engine.step()
    engine.reset_prefix_cache()
    internals.scheduler.log_probs.clear()
    internals.scheduler.take_sampled_tokens()
    internals.worker.take_fused_share()
