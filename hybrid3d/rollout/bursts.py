"""Run several decode steps per scheduling pass, and keep their log-probs in arrays.

vLLM spends more host time on each token than a small model spends GPU time. While all running
requests are decoding, the scheduler here reserves cache for a *burst* of tokens, and the worker
repeats the step that many times. Tokens past a stop token or a request's limit are dropped, so
samples are unchanged.

Model runner V2 expects at most two steps in flight when it reuses its pinned per-request buffers.
Two bursts are safe as well: within one, the buffers are rewritten with the same values, and the
next changes only the slots of requests whose further tokens are dropped.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from operator import sub
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import AsyncModelRunnerOutput

# When the batch is full, this fraction of its requests must end before waiting ones are admitted.
REFILL_SHARE = 1 / 16


class BurstScheduler(AsyncScheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # This maps each request to the log-probs of its sampled tokens, one array per pass.
        self.log_probs: dict[str, list[np.ndarray]] = defaultdict(list)
        self.set_burst(1)
        self.preemptions = 0
        self._admit_threshold = 0  # Waiting requests start once at most this many are running.
        self.before_freeing: Callable[[str, list[int], int], None] | None = None

    def set_burst(self, steps: int) -> None:
        self.num_lookahead_tokens = steps - 1  # vLLM reserves KV cache for these tokens.

    def schedule(self, *arguments: Any) -> Any:
        step = self._admit_in_batches(*arguments)
        requests = [self.requests[name] for name in step.num_scheduled_tokens]
        only_decoding = not _starts_requests(step)
        only_decoding &= step.total_num_scheduled_tokens == len(requests)
        step.repeats = 0
        if requests and only_decoding and not any(r.is_prefill_chunk for r in requests):
            lengths = [r.num_tokens + r.num_output_placeholders for r in requests]
            limits = (r.num_prompt_tokens + r.max_tokens for r in requests)
            left = min(max(map(sub, limits, lengths)), self.max_model_len - max(lengths))
            # The last token gets a pass of its own, or vLLM would schedule one more.
            step.repeats = max(0, min(self.num_lookahead_tokens, left - 1))
            for request in requests:
                request.num_computed_tokens += step.repeats
                request.num_output_placeholders += step.repeats
        return step

    def _admit_in_batches(self, *arguments: Any) -> Any:
        """Schedule a pass, admitting waiting requests only once several can start together.

        A pass that starts a request runs a single step, without a CUDA graph. If each finished
        request were replaced at once, nearly every pass would be that slow while requests wait.
        """
        max_num_seqs = self.scheduler_config.max_num_seqs
        self.max_num_running_reqs = (
            len(self.running) if len(self.running) > self._admit_threshold else max_num_seqs
        )
        step = super().schedule(*arguments)
        if _starts_requests(step):
            self._admit_threshold, running = max_num_seqs, len(self.running)
            spare_tokens = self.max_num_scheduled_tokens - step.total_num_scheduled_tokens
            if self.waiting and (
                running == max_num_seqs or self.waiting.peek_request().num_tokens <= spare_tokens
            ):  # The limit was max_num_seqs or the KV cache, not this pass's token budget.
                self._admit_threshold = int(running * (1 - REFILL_SHARE))
        return step

    def _update_request_with_output(self, request: Any, tokens: list[int]) -> tuple[Any, bool]:
        """Append several decode steps' tokens at once, with vLLM checking only the last.

        Returns the tokens that were kept, and whether the request has stopped.
        """
        early = tokens[:-1]
        fits = request.num_output_tokens + len(tokens) <= request.max_tokens
        no_stop_token = request.sampling_params.all_stop_token_ids.isdisjoint(early)
        if not (early and fits and no_stop_token) or request.async_tokens_to_discard:
            return super()._update_request_with_output(request, tokens)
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
        return super()._free_request(request, *rest, **options)

    def _call_before_freeing(self, request: Any, tokens_fed: int) -> None:
        if self.before_freeing:
            (blocks,) = self.kv_cache_manager.get_block_ids(request.request_id)
            self.before_freeing(request.request_id, blocks, tokens_fed)

    def update_from_output(self, step: Any, output: Any) -> Any:
        if output.logprobs is not None:
            rows = zip(
                output.req_ids, output.sampled_token_ids, output.logprobs.logprobs, strict=True
            )
            for name, tokens, values in rows:
                if tokens and name in self.requests:
                    self.log_probs[name].append(values)
            output.logprobs = None  # Otherwise vLLM makes a Python object of each log-prob.
        return super().update_from_output(step, output)


class BurstWorker:
    """A mixin for vLLM's workers that repeats a decode step as often as BurstScheduler asks."""

    def execute_model(self, scheduler_output: Any) -> Any:
        self._step = scheduler_output
        return super().execute_model(scheduler_output)  # type: ignore[misc]

    def sample_tokens(self, grammar_output: Any) -> Any:
        worker: Any = super()
        step, outputs = self._step, [worker.sample_tokens(grammar_output)]
        for _ in range(getattr(step, "repeats", 0)):  # vLLM's warm-up steps have no `repeats`.
            step = _next_step(step)
            worker.execute_model(step)
            outputs.append(worker.sample_tokens(None))
        return _Burst(outputs) if len(outputs) > 1 else outputs[0]


def _starts_requests(step: Any) -> bool:
    return bool(step.scheduled_new_reqs or step.scheduled_cached_reqs.resumed_req_ids)


def _next_step(step: Any) -> Any:
    """Advance a step's requests by one token, within the KV blocks that they already have."""
    requests = step.scheduled_cached_reqs
    advanced = replace(
        requests,
        new_block_ids=[None] * len(requests.req_ids),
        num_computed_tokens=[count + 1 for count in requests.num_computed_tokens],
        num_output_tokens=[count + 1 for count in requests.num_output_tokens],
    )
    return replace(
        step,
        scheduled_cached_reqs=advanced,
        finished_req_ids=set(),
        preempted_req_ids=set(),
        new_block_ids_to_zero=None,
        kv_cache_block_copies=None,
    )


class _Burst(AsyncModelRunnerOutput):
    """Merges the outputs of several steps into one, whose log-probs have a column per step."""

    def __init__(self, outputs: list[Any]) -> None:
        self._outputs = outputs

    def get_output(self) -> Any:
        steps = [
            o.get_output() if isinstance(o, AsyncModelRunnerOutput) else o for o in self._outputs
        ]
        first = steps[0]
        if any(step.req_ids != first.req_ids for step in steps):
            raise RuntimeError("vLLM reordered the requests within a burst")
        by_request = zip(*(step.sampled_token_ids for step in steps), strict=True)
        first.sampled_token_ids = [[token for (token,) in tokens] for tokens in by_request]
        if first.logprobs is not None:
            values = np.concatenate([step.logprobs.logprobs for step in steps], axis=1)
            first.logprobs = first.logprobs._replace(logprobs=values)
        return first
