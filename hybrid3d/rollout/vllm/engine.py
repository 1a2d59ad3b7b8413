"""Runs the official vLLM in this rank's process, on weight and KV cache memory given to it."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from hybrid3d import progress
from hybrid3d.batch.turn import NO_TOKENS, Tokens, Turn
from hybrid3d.garbage import collecting_rarely
from hybrid3d.models.shards import generation_shards
from hybrid3d.models.vision import is_tower
from hybrid3d.rollout.stop_strings import length_at_stop
from hybrid3d.rollout.vllm import bursts
from hybrid3d.rollout.vllm.data_parallel import Activity, announce
from hybrid3d.rollout.vllm.fp8_cache import fp8_layers
from hybrid3d.rollout.vllm.groups import make_groups
from hybrid3d.rollout.vllm.images import ImageInputs
from hybrid3d.rollout.vllm.internals import Internals, start_engine, stay_on_this_stream
from hybrid3d.rollout.vllm.lora import make_adapters
from hybrid3d.rollout.vllm.memory import Memory, starting_on
from hybrid3d.rollout.vllm.models import register_model_class
from hybrid3d.rollout.vllm.routing import RoutingLog
from hybrid3d.rollout.vllm.settings import Settings
from hybrid3d.rollout.vllm.warm_up import Extras, prepare_to_decode

VLLM_COUNTERS = [
    f"vllm:{name}"
    for name in ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits")
]


class Engine:
    """Samples turns. It knows nothing of groups or rewards.

    `submit`, `abort` and `step` work inside `generating`, in any order. All ranks of a generation
    replica must make the same calls.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._config = settings.config
        self._world = settings.world
        self._routing = None
        if settings.actor.replay_routing:
            self._routing = RoutingLog(settings.actor.model, self._world.device)
        self._images: ImageInputs | None = None
        self._names = map(str, count())
        self._active: dict[str, tuple[Turn, str]] = {}  # by our name, with vLLM's name
        self._checked: dict[str, int] = {}  # how many tokens have been searched for stop strings
        self._temperature = 1.0
        self._version = 0
        self._peak_usage = 0.0
        self._sampled_tokens = 0

    @contextmanager
    def generating(self, temperature: float, version: int) -> Iterator[None]:
        """Sample at this temperature, or greedily, from the weights of step `version`.

        The log-probs are the trainer's: after the temperature, and before top-k and top-p.
        """
        self._temperature = temperature or 1.0
        self._version = version
        self.internals.runner.sampler.temperature = self._temperature
        with collecting_rarely():  # Looking for cycles among vLLM's objects leaves the GPU idle.
            yield
            self._abort_all()
            while self._join_pass(Activity.DONE) is not Activity.DONE:
                pass

    @property
    def unfinished(self) -> int:
        return len(self._active)

    def count_sampled_tokens(self) -> int:
        """Return the number of tokens that vLLM has sampled so far. Any thread may call this."""
        return self._sampled_tokens

    def room(self) -> int:
        """Return how many more turns should be submitted to vLLM now.

        A scheduler pass that starts a request is slow, so they are submitted in batches. The result
        is 0 until a whole batch has room and no request is waiting.
        """
        max_num_seqs = self.settings.max_sequences
        refill_size = max(1, int(max_num_seqs * bursts.REFILL_SHARE))
        if self.internals.scheduler.waiting or max_num_seqs - self.unfinished < refill_size:
            return 0
        return refill_size

    def submit(self, turn: Turn) -> None:
        """Submit a turn to vLLM. One that was aborted continues from its last token."""
        if turn.images and turn.images[-1].end >= len(turn.prompt_ids):
            raise ValueError("a prompt must have a token after its last image")
        name = next(self._names)
        prompt = tokens_input(turn.all_ids.tolist())
        params = self._params(turn)
        self.internals.scheduler.images_of_next_request = turn.images
        vllm_name = self.vllm.add_request(name, prompt, params)
        if turn.images:
            assert self._images, "only a job with a vision tower has a processor to make images"
            self._images.expect(vllm_name, turn.images)
        self._active[name] = turn, vllm_name
        if turn.sampling.stop:
            self._checked[name] = 0
        if drafter := self.internals.scheduler.drafter:
            drafter.start(vllm_name, turn.prompt_ids)

    def abort(self, turns: Iterable[Turn]) -> None:
        """Stop work on these turns. Each stays unfinished, and keeps its tokens so far."""
        chosen, requests = set(turns), self.internals.scheduler.requests
        sampled = {
            name: list(requests[vllm_name].output_token_ids)
            for name, (turn, vllm_name) in self._active.items()
            if turn in chosen
        }
        self.vllm.abort_request(list(sampled))
        for name, ids in sampled.items():
            self._record(name, ids)

    def step(self) -> list[Turn]:
        """Make one pass of vLLM's scheduler, and return the turns that ended in it."""
        outputs, ended = self.vllm.step(), []
        self._sampled_tokens += self.internals.scheduler.take_sampled_tokens()
        self._world.watchdog.beat()
        self._peak_usage = max(self._peak_usage, self.internals.cache_usage())
        for output in outputs:
            name, ids = output.request_id, output.outputs[0].token_ids
            kept = self._length_at_stop(name, ids) if name in self._checked else None
            ended.append(self._record(name, ids[:kept]))
            ended[-1].finish_reason = "stop" if kept else output.outputs[0].finish_reason
            ended[-1].cached_tokens = output.num_cached_tokens or 0
        return ended + self._end_at_stop_strings()

    def run_dummy_batch(self) -> bool:
        """Join the other DP ranks' expert collectives while idle, and say if any made a pass."""
        return self._join_pass(Activity.WAITING) > Activity.WAITING

    def _join_pass(self, own: Activity) -> Activity:
        joint = announce(own)
        if joint.activity is Activity.OUR_STEP:
            self.internals.worker.fused_decode.run_idle(joint.requests)
        elif joint.activity is Activity.VLLMS_PASS:
            unfitted = [layer for layer in self._fp8_layers.values() if not layer.is_fitted]
            self.internals.worker.execute_dummy_batch()
            for layer in unfitted:  # A dummy token must not set the scales.
                layer.forget_scales()
        self._world.watchdog.beat()
        return joint.activity

    def _end_at_stop_strings(self) -> list[Turn]:
        """End the running requests that have met a stop string, and return their turns."""
        ended, requests = [], self.internals.scheduler.requests
        for name in list(self._checked):
            ids = list(requests[self._active[name][1]].output_token_ids)
            if kept := self._length_at_stop(name, ids):
                cached = self.internals.cached_tokens(self._active[name][1])
                self.vllm.abort_request([name])
                ended.append(self._record(name, ids[:kept]))
                ended[-1].finish_reason, ended[-1].cached_tokens = "stop", cached
        return ended

    def _length_at_stop(self, name: str, ids: list[int]) -> int | None:
        """Return how many of a request's tokens to keep, if a new one completes a stop string."""
        turn, _ = self._active[name]
        checked = self._checked[name]
        self._checked[name] = len(ids)
        earlier = turn.tokens.ids.tolist()
        stops = turn.sampling.stop
        assert self.settings.decode, "stop strings need a tokenizer"
        found = length_at_stop(
            [*earlier, *ids], len(earlier) + checked, stops, self.settings.decode
        )
        return found and found - len(earlier)

    def _record(self, name: str, ids: list[int]) -> Turn:
        """Append what a request has sampled to its turn, and forget the request."""
        turn, vllm_name = self._active.pop(name)
        self._checked.pop(name, None)
        if self._images:
            self._images.forget(vllm_name)
        bursts_of_log_probs = self.internals.scheduler.log_probs.pop(vllm_name, [])
        log_probs = np.concatenate([NO_TOKENS.log_probs, *bursts_of_log_probs])[: len(ids)]
        mask, versions = np.ones(len(ids), bool), np.full(len(ids), self._version, np.int32)
        turn.extend(Tokens(np.array(ids, np.int32), mask, log_probs, versions))
        if drafter := self.internals.scheduler.drafter:
            drafter.end(vllm_name, turn.tokens.ids)
        if self._routing:
            turn.routing = _merged_routing(turn, self._routing.take(vllm_name))
        return turn

    def _abort_all(self) -> None:
        self.abort([turn for turn, _ in self._active.values()])
        while self.internals.busy():  # a whole burst may be under way, past the last stop token
            self.vllm.step()

    def _params(self, turn: Turn) -> Any:
        sampling, ignore_eos = turn.sampling, self._config.ignore_eos
        if sampling.temperature not in (0, self._temperature):
            raise ValueError(f"the engine samples at temperature {self._temperature}, or greedily")
        seed = sampling.seed
        if turn.length:  # else a sampler with a stream of its own would repeat its numbers
            seed = int(np.random.default_rng([seed, turn.length]).integers(2**63))
        return SamplingParams(
            temperature=sampling.temperature / self._temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=seed,
            max_tokens=sampling.max_tokens - turn.length,
            ignore_eos=ignore_eos,
            stop_token_ids=[
                *sampling.stop_token_ids,
                *([] if ignore_eos else self.settings.stop_ids),
            ],
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )

    def take_metrics(self) -> dict[str, float]:
        """Return this rank's vLLM metrics, and reset its peak KV cache usage and preemptions."""
        scheduler = self.internals.scheduler
        metrics = {
            "kv_cache_usage_max": self._peak_usage,
            "fused_decode_share": self.internals.worker.take_fused_share(),
            "preemptions": scheduler.preemptions,
        }
        self._peak_usage = 0.0
        scheduler.preemptions = 0
        if scheduler.drafter:
            metrics |= scheduler.drafter.take_metrics()
        if not self._config.disable_log_stats:
            counters = (m for m in self.vllm.get_metrics() if m.name in VLLM_COUNTERS)
            metrics |= {m.name.replace(":", "/"): m.value for m in counters}
        return {f"rollout/{name}": value for name, value in metrics.items()}

    # What the sharding manager uses.

    def connect(self) -> None:
        """Make vLLM's process groups, which take memory of their own. A collective."""
        if self._world.device.type == "cuda":
            stay_on_this_stream()
        make_groups(self.settings.layout, self._world, self.settings.peer_access)

    def cache_bytes(self, weight_bytes: int, reserved: int) -> int:
        """Return a KV cache size in bytes that leaves `reserved` bytes free. A collective."""
        routing_bytes = self._routing.bytes_per_token if self._routing else 0
        return self.settings.cache_bytes(weight_bytes, reserved, routing_bytes)

    def start(self, weights: dict[str, Tensor], cache: Tensor) -> None:
        """Start vLLM with these tensors as its parameters, and these bytes as its KV cache."""
        model = self.settings.actor.model
        register_model_class(model.family.causal_class)
        adapters, share = {}, self.settings.layout.share(self.settings.world.rank)
        if model.lora:
            shards = [each for each in generation_shards(model, share) if not is_tower(each.name)]
            adapters = make_adapters(model.lora, shards, weights)
        self._memory = Memory(weights, cache, {}, adapters)
        with (
            progress.phase("starting vLLM"),
            collecting_rarely(),
            self.settings.arguments(len(cache)) as arguments,
            starting_on(self._memory),
        ):
            self.vllm = start_engine(arguments)
        self.internals = Internals(self.vllm)
        if self._routing:
            self._routing.attach(self.internals.model, self.internals.runner.kv_cache_config)
        self.internals.scheduler.set_burst(self._config.decode_steps)
        if model.tower:
            self._images = ImageInputs(self.internals.runner, self.settings.actor, weights)
            self.internals.scheduler.whole_runs = model.tower.bidirectional
        self._fp8_layers = {}
        if self._config.fp8_cache:
            reach = self._config.max_model_len
            self._fp8_layers = fp8_layers(self.internals, model, reach, self.settings.dtype)
        formats = {index: layer.format for index, layer in self._fp8_layers.items()}
        extras = Extras(adapters, formats, self._images, self._routing)
        with progress.phase("compiling and warming up vLLM"):
            prepare_to_decode(self.vllm, self.internals, self.settings, extras)
        self._forget_fp8_scales()  # The warm-up has set them from made-up tokens.
        self.internals.scheduler.before_freeing = self._routing and self._routing.keep
        lent = range(cache.data_ptr(), cache.data_ptr() + len(cache))
        if any(tensor.data_ptr() not in lent for tensor in self.internals.cache_tensors()):
            raise RuntimeError("vLLM put its KV cache outside the lent block")
        may_be_stale = self.internals.ignores_stale_cache() and not self._config.fp8_cache
        self.cache_to_zero = cache[:0] if may_be_stale else cache

    def wake_up(self) -> None:
        """Forget the cached prefixes, as the weights are new and training has used the cache."""
        if not self.vllm.reset_prefix_cache():
            raise RuntimeError("vLLM could not reset its prefix cache")
        self.cache_to_zero.zero_()
        self._forget_fp8_scales()
        for name, copy in self._memory.copies.items():
            copy.copy_(self._memory.weights[name])
        for adapter in self._memory.adapters.values():
            adapter.refresh()

    def _forget_fp8_scales(self) -> None:
        for layer in self._fp8_layers.values():
            layer.forget_scales()

    def weights(self) -> dict[str, Tensor]:
        """Return the tensors that vLLM computes with, in the shapes that it was given."""
        bound = dict(self.internals.model.named_parameters())
        return self._memory.weights | bound | self._memory.copies

    def sleep(self) -> None:
        """Abort unfinished requests, and wait until training can safely reuse vLLM's memory."""
        self._abort_all()
        if self._images:
            self._images.drop_outputs()

    def stop(self) -> None:
        """Shut vLLM down, so that it can be started again on other memory."""
        self.internals.shut_down()
        self._images = None
        del self.vllm, self.internals, self._memory, self._fp8_layers
        gc.unfreeze()  # vLLM froze the heap, its own objects included
        gc.collect()


def _merged_routing(turn: Turn, recorded: np.ndarray) -> np.ndarray:
    """Return a turn's expert choices, extended by those `recorded` for its new tokens.

    Earlier tokens keep the experts that they were sampled with. Unknown choices are -1.
    """
    positions = len(turn.prompt_ids) + turn.length - 1 if turn.length else 0
    if turn.routing is None and len(recorded) == positions:
        return recorded
    merged = np.full((positions, *recorded.shape[1:]), -1, recorded.dtype)
    for part in recorded, turn.routing:
        if part is not None:
            merged[: len(part)] = part[:positions]
    return merged
