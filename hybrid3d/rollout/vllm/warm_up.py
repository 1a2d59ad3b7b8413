"""Makes a new engine ready to decode: chooses its step, compiles its kernels, captures graphs."""

import logging
from typing import Any, NamedTuple

from vllm import SamplingParams
from vllm.inputs import tokens_input

from hybrid3d.job.decoding import pass_widths, why_config_keeps_vllms_step
from hybrid3d.kernels.compilation import compiling_in_parallel
from hybrid3d.kernels.decode.fp8 import Fp8Format
from hybrid3d.rollout.drafts import Drafter, DraftPolicy, RoutedWeights
from hybrid3d.rollout.vllm.decode_caches import DecodeCaches, Shape, give_rope_tables_to_prefill
from hybrid3d.rollout.vllm.decode_graphs import DecodeGraphs
from hybrid3d.rollout.vllm.fused_decode import FusedDecode
from hybrid3d.rollout.vllm.images import ImageInputs
from hybrid3d.rollout.vllm.internals import Internals
from hybrid3d.rollout.vllm.lora import STACKED, Adapters
from hybrid3d.rollout.vllm.models import fuse_zero_centered_norms
from hybrid3d.rollout.vllm.routing import RoutingLog
from hybrid3d.rollout.vllm.settings import Settings, graph_sizes

log = logging.getLogger(__name__)

PROMPT_TOKENS = 100  # Gated DeltaNet's kernels need more than one chunk of 64 to be tuned.


class Extras(NamedTuple):
    """Holds what hybrid3d has added to vLLM's model, which our decode step must apply too."""

    adapters: Adapters
    fp8_formats: dict[int, Fp8Format]  # by the indices of the layers
    images: ImageInputs | None
    routing: RoutingLog | None


def prepare_to_decode(
    engine: Any, internals: Internals, settings: Settings, extras: Extras
) -> None:
    """Install our decode step if it applies, log which one runs, and warm it up. A collective."""
    fused = None
    if reason := settings.why_vllm_decodes:
        log.info(f"{'decode step':<14}vLLM's, because {reason}")
        if settings.config.asks_for_drafts and settings.allows_drafts:  # Else it has a notice.
            log.warning("rollout.speculative_tokens has no effect: vLLM's step makes no drafts")
    else:
        log.info(f"{'decode step':<14}hybrid3d's, because it has kernels for all of these layers")
        fused = _fused_decode(internals.runner, settings, extras)
        internals.worker.fused_decode = fused
    if extras.images:
        extras.images.extend_rope_table()
    if settings.world.device.type == "cuda":
        _warm_up(engine, internals, settings, fused)
    if settings.draft_tokens:
        internals.scheduler.drafter = _drafter(settings, internals.model)


def _fused_decode(runner: Any, settings: Settings, extras: Extras) -> FusedDecode:
    model = settings.actor.model
    caches = DecodeCaches(runner, model, _shapes(settings), extras.fp8_formats)
    give_rope_tables_to_prefill(caches, runner.get_model())
    graphs = DecodeGraphs(runner, model, extras.adapters, caches, extras.routing)
    return FusedDecode(runner, graphs, extras.images.rope_shifts if extras.images else None)


def _shapes(settings: Settings) -> list[Shape]:
    """List the batches that our decode step gets a CUDA graph for."""
    shapes = []
    for width in pass_widths(settings.draft_tokens):
        most_requests = min(settings.max_sequences, settings.max_rows // width)
        shapes += [Shape(requests, width) for requests in graph_sizes(most_requests)]
    return shapes


def _drafter(settings: Settings, vllm_model: Any) -> Drafter:
    model = settings.actor.model
    sizes = {name: weight.numel() for name, weight in vllm_model.named_parameters()}
    in_experts = sum(size for name, size in sizes.items() if name.endswith(STACKED))
    chosen_share = model.moe.top_k / model.moe.num_experts if model.moe else 0.0
    cached_per_token = model.cached_per_token(settings.layout.tp)
    policy = DraftPolicy(
        pass_widths(settings.draft_tokens),
        weights=sum(sizes.values()) - in_experts,
        cached_per_token=cached_per_token * settings.cache_item_bytes / settings.dtype.itemsize,
        device=settings.world.device.type,
        routed=RoutedWeights(in_experts, chosen_share),
    )
    return Drafter(policy, settings.max_rows)


def _warm_up(
    engine: Any, internals: Internals, settings: Settings, fused: FusedDecode | None
) -> None:
    if not why_config_keeps_vllms_step(settings.config):
        fuse_zero_centered_norms(internals.model)
    if fused:
        _warm_up_our_step(internals, settings, fused)
    else:
        with compiling_in_parallel():
            internals.run_each_size()
        internals.capture_graphs()
    _answer_one_prompt(engine, internals)


def _warm_up_our_step(internals: Internals, settings: Settings, fused: FusedDecode) -> None:
    model = settings.actor.model
    needs_largest_pass = model.moe or model.recurrent
    with compiling_in_parallel():
        if needs_largest_pass:
            internals.run_largest_pass()
        fused.run_each_kernel()
    if needs_largest_pass:  # The first time, its kernels were compiled and did not run.
        internals.run_largest_pass()
    fused.graphs.capture()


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
