"""Run several decode steps per scheduling pass, and keep their log-probs in arrays.

vLLM spends more host time on each token than a small model spends GPU time. While all running
requests are decoding, the scheduler here reserves cache for a *burst* of tokens, and the worker
repeats the step that many times. Tokens past a stop token or a request's limit are dropped, so
samples are unchanged. With drafts, it reserves the most that a burst can give, and takes back the
rest when the tokens arrive.

vLLM's model runner expects at most two steps in flight when it reuses its pinned per-request
buffers. Two bursts are safe as well: within one, the buffers are rewritten with the same values,
and the next changes only the slots of requests whose further tokens are dropped.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise, starmap
from operator import sub
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import AsyncModelRunnerOutput

from hybrid3d.rollout.drafts import Drafter, Drafts
from hybrid3d.rollout.vllm.image_scheduler import ImageScheduler

# When the batch is full, this fraction of its requests must end before waiting ones are admitted.
REFILL_SHARE = 1 / 16


class Burst(NamedTuple):
    """Describes a pass in which every request is decoding."""

    steps: int  # the most tokens that a request can gain
    shared_tokens: np.ndarray  # the cached prefix of each request that the one before it has too
    stop_ids: list[int]  # the stop tokens that are common to all requests
    drafts: Drafts | None

    @property
    def width(self) -> int:
        """The number of rows that each request has in a pass of the model."""
        return self.drafts.width if self.drafts else 1

    @property
    def passes(self) -> int:
        return self.steps // self.width


class BurstScheduler(ImageScheduler, AsyncScheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # This maps each request to the log-probs of its sampled tokens, one array per pass.
        self.log_probs: dict[str, list[np.ndarray]] = defaultdict(list)
        self._prompts: dict[str, bytes] = {}  # of the unfinished requests, to sort them by
        self.drafter: Drafter | None = None
        self.set_burst(1)
        # Full attention's blocks show which prefixes are shared. A window's are freed as it moves.
        groups = self.kv_cache_manager.coordinator.single_type_managers
        self._whole_cache = max(groups, key=lambda group: isinstance(group, FullAttentionManager))
        self.preemptions = 0
        self._sampled_tokens = 0  # including those that a burst samples past a stop token
        self._admit_threshold = 0  # Waiting requests start once at most this many are running.
        self._admitted_all = False  # in the last pass
        self.before_freeing: Callable[[str, Sequence[list[int]], int], None] | None = None

    def set_burst(self, passes: int, width: int = 1) -> None:
        """Set the size of the next bursts."""
        self._passes = passes
        self._width = width
        self.num_lookahead_tokens = passes * width - 1  # vLLM reserves KV cache for these tokens.

    def take_sampled_tokens(self) -> int:
        """Return the number of tokens that have been sampled since the last call."""
        count = self._sampled_tokens
        self._sampled_tokens = 0
        return count

    def add_request(self, request: Any) -> None:
        self._prompts[request.request_id] = array("i", request.prompt_token_ids).tobytes()
        super().add_request(request)

    def schedule(self, *arguments: Any) -> Any:
        prefilling = any(request.is_prefill_chunk for request in self.running)
        step = self._admit_in_batches(*arguments)
        step.burst = None
        if step.num_scheduled_tokens and not prefilling and not _starts_requests(step):
            # Only neighbours share the reading of a prompt, and agents' turns start in any order.
            names = sorted(step.num_scheduled_tokens, key=self._prompts.__getitem__)
            step.num_scheduled_tokens = {name: step.num_scheduled_tokens[name] for name in names}
            step.burst = self._reserve_burst([self.requests[name] for name in names])
        return step

    def _min_in_flight_output_tokens(self, request: Any) -> int:
        """Count a whole burst, where vLLM counts a token for each pass that is under way."""
        return request.num_output_placeholders

    def _reserve_burst(self, requests: list[Any]) -> Burst:
        """Extend the decode step that was just scheduled for these requests to a burst."""
        lengths = [r.num_tokens + r.num_output_placeholders for r in requests]
        limits = (r.num_prompt_tokens + r.max_tokens for r in requests)
        left = min(max(map(sub, limits, lengths)), self.max_model_len - max(lengths))
        most_steps = 1 + max(0, left)
        drafts = self._plan_drafts(requests, most_steps)
        width = drafts.width if drafts else 1
        steps = width * min(self._passes, most_steps // width)
        for request in requests:
            request.num_computed_tokens += steps - 1
            request.num_in_flight_tokens += steps - 1
            request.num_output_placeholders += steps - 1
        shared = self._shared_tokens(requests)
        first, *others = (request.sampling_params.stop_token_ids for request in requests)
        if self.drafter:  # This burst's cache is reserved already, so the choice is for the next.
            cached_tokens = sum(lengths) - int(shared.sum())
            self.set_burst(self._passes, self.drafter.choose_width(len(requests), cached_tokens))
        return Burst(steps, shared, sorted(set(first).intersection(*others)), drafts)

    def _shared_tokens(self, requests: list[Any]) -> np.ndarray:
        """Count the cached tokens that each request has in common with the one before it."""
        blocks = (self._whole_cache.req_to_blocks[request.request_id] for request in requests)
        counts = np.array([0, *starmap(_count_shared, pairwise(blocks))])
        return counts * self._whole_cache.block_size

    def _plan_drafts(self, requests: list[Any], most_steps: int) -> Drafts | None:
        """Plan drafts at the width that was chosen after the last burst, if that still fits."""
        width = self._width
        if not self.drafter or not 1 < width <= most_steps:
            return None
        if len(requests) * width > self.drafter.max_rows:
            return None
        return self.drafter.plan(width, {r.request_id: r.num_tokens for r in requests})

    def _admit_in_batches(self, *arguments: Any) -> Any:
        """Schedule a pass, admitting waiting requests only once several can start together.

        A pass that starts a request runs a single step, without a CUDA graph. If each finished
        request were replaced at once, nearly every pass would be that slow while requests wait.
        The same goes for agents' turns, which arrive one by one: a burst follows each start.
        """
        max_num_seqs = self.scheduler_config.max_num_seqs
        limit = 0 if self._admitted_all else self._admit_threshold
        self.max_num_active_reqs = len(self.running) if len(self.running) > limit else max_num_seqs
        step = super().schedule(*arguments)
        self._admitted_all = _starts_requests(step) and not self.waiting
        if _starts_requests(step):
            self._admit_threshold, running = max_num_seqs, len(self.running)
            spare_tokens = self.max_num_scheduled_tokens - step.total_num_scheduled_tokens
            if self.waiting and (
                running == max_num_seqs or self.waiting.peek_request().num_tokens <= spare_tokens
            ):  # The limit was max_num_seqs or the KV cache, not this pass's token budget.
                self._admit_threshold = int(running * (1 - REFILL_SHARE))
        return step

    def _update_request_with_output(
        self, request: Any, tokens: list[int], is_stale: bool = False
    ) -> tuple[Any, bool]:
        """Append several decode steps' tokens at once, with vLLM checking only the last.

        Returns the tokens that were kept, and whether the request has stopped. The tokens are
        stale if the request was preempted while they were being sampled.
        """
        early = tokens[:-1]
        fits = request.num_output_tokens + len(tokens) <= request.max_tokens
        no_stop_token = request.sampling_params.all_stop_token_ids.isdisjoint(early)
        if is_stale or not (early and fits and no_stop_token):
            return super()._update_request_with_output(request, tokens, is_stale)
        request.append_output_token_ids(early)
        request.num_output_placeholders -= len(early)
        return tokens, super()._update_request_with_output(request, tokens[-1:])[1]

    def _preempt_request(self, request: Any, *rest: Any, **options: Any) -> Any:
        self.preemptions += 1
        # A preempted request may still finish in a pass that is in flight.
        self._call_before_freeing(request, request.num_computed_tokens)
        return super()._preempt_request(request, *rest, **options)

    def _free_request(self, request: Any, *rest: Any, **options: Any) -> Any:
        self._call_before_freeing(request, min(request.num_tokens - 1, request.num_computed_tokens))
        del self._prompts[request.request_id]
        return super()._free_request(request, *rest, **options)

    def _call_before_freeing(self, request: Any, tokens_fed: int) -> None:
        if self.before_freeing:
            blocks = self.kv_cache_manager.get_block_ids(request.request_id)
            self.before_freeing(request.request_id, blocks, tokens_fed)

    def update_from_output(self, step: Any, output: Any) -> Any:
        if step.burst:  # vLLM takes this many off each request's tokens in flight.
            step.num_scheduled_tokens = dict.fromkeys(step.num_scheduled_tokens, step.burst.steps)
        if step.burst and step.burst.drafts:
            self._take_back_unused(step.burst, output)
        self._sampled_tokens += sum(map(len, output.sampled_token_ids))
        if output.logprobs is not None:
            rows = zip(
                output.req_ids, output.sampled_token_ids, output.logprobs.logprobs, strict=True
            )
            for name, tokens, values in rows:
                if tokens and name in self.requests:
                    self.log_probs[name].append(values[: len(tokens)])
            output.logprobs = None  # Otherwise vLLM makes a Python object of each log-prob.
        return super().update_from_output(step, output)

    def _take_back_unused(self, burst: Burst, output: Any) -> None:
        """Set each request back by the tokens that wrong drafts have cost it, and count those."""
        assert self.drafter
        whole_bursts = []  # the tokens of each request that took part in every pass
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            request = self.requests.get(name)
            if request is None or request.num_stale_output_tokens:  # It ended, or was preempted.
                continue
            unused = burst.steps - len(tokens)
            request.num_computed_tokens -= unused
            request.num_output_placeholders -= unused
            if tokens[-1] not in burst.stop_ids:
                whole_bursts.append(len(tokens))
        if whole_bursts:
            self.drafter.observe(burst.width, burst.passes * len(whole_bursts), sum(whole_bursts))


class BurstWorker:
    """A mixin for vLLM's workers that repeats a decode step as often as BurstScheduler asks."""

    fused_decode: Any = None  # If there is a `FusedDecode`, it runs each burst as a whole.
    _tokens = 0
    _fused_tokens = 0

    def take_fused_share(self) -> float:
        """Return the share of tokens that `fused_decode` has sampled since the last call."""
        share = self._fused_tokens / max(1, self._tokens)
        self._tokens = 0
        self._fused_tokens = 0
        return share

    def execute_model(self, scheduler_output: Any) -> Any:
        self._step = scheduler_output
        self._burst = getattr(scheduler_output, "burst", None)  # vLLM's scheduler makes none.
        if self._burst and self.fused_decode:
            return None
        return super().execute_model(scheduler_output)  # type: ignore[misc]

    def sample_tokens(self, grammar_output: Any) -> Any:
        passes = self._burst.passes if self._burst else 1
        tokens = passes * len(self._step.num_scheduled_tokens)
        self._tokens += tokens
        if self._burst and self.fused_decode:
            self._fused_tokens += tokens
            return self.fused_decode.run(self._step)
        first = super().sample_tokens(grammar_output)  # type: ignore[misc]
        return _MergedOutputs([first, *self._repeat(passes - 1)]) if passes > 1 else first

    def _repeat(self, times: int) -> list[Any]:
        """Run the last decode step's requests further, within the KV blocks that they have.

        The batch stays the same, so the runner is spared its loops over the requests.
        """
        worker: Any = super()
        runner = self.model_runner  # type: ignore[attr-defined]
        batch = runner.gather_batch_req_state(self._step, False)
        rows = batch[0].idx_mapping_np
        same_requests = SchedulerOutput.make_empty()
        same_requests.num_scheduled_tokens = self._step.num_scheduled_tokens
        same_requests.total_num_scheduled_tokens = self._step.total_num_scheduled_tokens
        outputs = []
        with patch.object(runner, "gather_batch_req_state", lambda *_: batch):
            for _ in range(times):
                runner.req_states.num_computed_tokens_np[rows] += 1
                worker.execute_model(same_requests)
                outputs.append(worker.sample_tokens(None))
        return outputs


def _starts_requests(step: Any) -> bool:
    """Tell whether a pass starts a request, or resumes one that was preempted."""
    return bool(step.scheduled_new_reqs)


def _count_shared(first: list[Any], second: list[Any]) -> int:
    """Count the leading KV blocks that two requests have in common.

    The prefix cache shares a block only if all tokens up to its end are equal.
    """
    places = range(min(len(first), len(second)))
    return bisect_left(places, True, key=lambda place: first[place] is not second[place])


class _MergedOutputs(AsyncModelRunnerOutput):
    """Merges the outputs of several steps into one, whose log-probs have a column per step."""

    def __init__(self, outputs: list[Any]) -> None:
        self._outputs = outputs

    def get_kv_connector_output(self) -> None:
        """Return nothing, as the KV cache has no connector."""

    def get_output(self) -> Any:
        merged = self._outputs[-1].get_output()  # It waits for the copies of all the steps.
        tokens = [output.sampled_token_ids for output in self._outputs]
        log_probs = [output.logprobs_tensors.logprobs.numpy() for output in self._outputs]
        merged.sampled_token_ids = np.concatenate(tokens, axis=1).tolist()
        merged.logprobs = merged.logprobs._replace(logprobs=np.concatenate(log_probs, axis=1))
        return merged
