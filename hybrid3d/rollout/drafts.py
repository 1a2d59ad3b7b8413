"""Decides how many tokens a burst drafts, and which texts the drafts are looked up in.

Every decision depends only on the requests and their tokens, and never on a clock, because the
ranks of a TP group each decide alone and must agree.
"""

import zlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The products of this many rows take about as long as reading the weights. The GPU's is an H100's.
RIDGE_ROWS = {"cuda": 200, "cpu": 2}
MIN_GAIN = 1.03  # Drafts must promise this speed-up, since they also launch more kernels.
FIRST_GUESS = 0.4  # the chance that a draft is right, before any has been verified
FIRST_GUESS_PASSES = 4  # The guess counts as much as this many passes of one request.
HALF_LIFE_PASSES = 2000  # A request's pass counts half as much after this many newer ones.
TRIAL_BUDGET = 0.0025  # the share of the time that trials may cost while drafts do not pay
HISTORY_TOKENS = 2**26  # 256 MiB of host memory
HISTORY_RESPONSES = 16  # for each prompt


def tokens_per_pass(chance: float | np.ndarray, width: int) -> np.ndarray:
    """Return what a request gains in a pass, if each of its drafts is right with this chance."""
    return np.polyval(np.ones(width), chance)


def _weight_of(passes: int) -> float:
    """Return the share that this many of the newest passes have in a long moving average."""
    return 1 - 0.5 ** (passes / HALF_LIFE_PASSES)


class RoutedWeights(NamedTuple):
    """Counts the weights of a model's routed experts, of which a row uses only a share."""

    size: int = 0
    share: float = 0.0

    def read_by(self, rows: int) -> float:
        """Estimate how many are read for this many rows, if each chooses its experts at random."""
        return self.size * (1 - (1 - self.share) ** rows)


NO_EXPERTS = RoutedWeights()


class DraftPolicy:
    """Chooses the width that gives the most tokens for the time, from how drafts have fared.

    A pass's time is estimated as that of reading the weights and the KV cache, and of the products.
    Drafts add to the products, and to the experts that are read.
    """

    def __init__(
        self,
        widths: Sequence[int],
        weights: int,
        cached_per_token: float,
        device: str,
        routed: RoutedWeights = NO_EXPERTS,
    ) -> None:
        """`weights` counts those that every row uses.

        `cached_per_token` is the size of a token's keys and values, in units of one weight.
        """
        self._widths = widths
        self._weights = weights
        self._cached_per_token = cached_per_token
        self._routed = routed
        self._time_per_row = (weights + routed.read_by(1)) / RIDGE_ROWS[device]
        self.chance = FIRST_GUESS
        self._evidence = _weight_of(FIRST_GUESS_PASSES)  # It grows towards 1.
        self._trial_time = 0.0  # what trials may still spend

    def observe(self, width: int, passes: int, tokens: int) -> None:
        """Learn that `passes` passes of one request each, at this width, gave `tokens` tokens."""
        chances = np.linspace(0, 1, 101)
        seen = float(np.interp(tokens / passes, tokens_per_pass(chances, width), chances))
        weight = _weight_of(passes)
        self._evidence += weight * (1 - self._evidence)
        self.chance += (seen - self.chance) * weight / self._evidence

    def choose(self, requests: int, cached_tokens: int, max_rows: int) -> int:
        """Return the width for a batch whose attention reads `cached_tokens` tokens."""
        widths = [width for width in self._widths if requests * width <= max_rows]
        reading = self._weights + cached_tokens * self._cached_per_token
        times = {w: reading + self._time_of_rows(requests * w) for w in widths}
        rates = {w: tokens_per_pass(self.chance, w) / times[w] for w in widths}
        best = max(widths, key=rates.__getitem__)
        if rates[best] >= MIN_GAIN * rates[1]:
            return best
        if len(widths) == 1:
            return 1
        # The model's text changes as it learns, so drafts are tried now and then.
        trial_cost = MIN_GAIN * times[widths[1]] - times[1]
        self._trial_time = min(trial_cost, self._trial_time + TRIAL_BUDGET * times[1])
        if self._trial_time < trial_cost:
            return 1
        self._trial_time = 0.0
        return widths[1]

    def _time_of_rows(self, rows: int) -> float:
        return rows * self._time_per_row + self._routed.read_by(rows)


def scope_of(prompt_ids: np.ndarray) -> int:
    """Return the number under which all responses to this prompt share their text."""
    return zlib.crc32(prompt_ids.astype(np.int32).tobytes()) << 24  # Tokens fill the bits below.


class History:
    """Keeps the last responses to each prompt, from this step and earlier ones, up to a limit."""

    def __init__(self) -> None:
        self._responses: OrderedDict[int, list[np.ndarray]] = OrderedDict()
        self._tokens = 0

    def add(self, scope: int, ids: np.ndarray) -> None:
        responses = self._responses.setdefault(scope, [])
        self._responses.move_to_end(scope)
        responses.append(ids)
        self._tokens += len(ids)
        if len(responses) > HISTORY_RESPONSES:
            self._tokens -= len(responses.pop(0))
        while self._tokens > HISTORY_TOKENS:
            _, oldest = self._responses.popitem(last=False)
            self._tokens -= sum(map(len, oldest))

    def get(self, scope: int) -> list[np.ndarray]:
        return self._responses.get(scope, [])


class Drafts(NamedTuple):
    """Tells a burst how many tokens to draft, and what to enter in the lookup table first."""

    width: int  # rows for each request
    scopes: np.ndarray
    known_tokens: np.ndarray  # how much of each request's text the table has
    earlier: list[tuple[int, np.ndarray]]  # finished responses that it lacks, with their scopes


class Drafter:
    """Plans the drafts of one replica's bursts, and counts how many of them were right."""

    def __init__(self, policy: DraftPolicy, max_rows: int) -> None:
        self._policy = policy
        self.max_rows = max_rows
        self._history = History()
        self._scopes: dict[str, int] = {}  # of the running requests, by name
        self._known_tokens: dict[str, int] = {}
        self._entered_scopes: set[int] = set()  # those of the last burst that drafted
        self._passes = 0
        self._drafted = 0
        self._accepted = 0

    def start(self, name: str, prompt_ids: np.ndarray) -> None:
        self._scopes[name] = scope_of(prompt_ids)

    def end(self, name: str, response_ids: np.ndarray) -> None:
        scope = self._scopes.pop(name)
        if len(response_ids):
            self._history.add(scope, response_ids)
        if self._known_tokens.pop(name, None) is None:  # The table has none of this response.
            self._entered_scopes.discard(scope)

    def choose_width(self, requests: int, cached_tokens: int) -> int:
        return self._policy.choose(requests, cached_tokens, self.max_rows)

    def plan(self, width: int, lengths: dict[str, int]) -> Drafts:
        """Plan a burst for the named requests, whose texts have at least these lengths.

        Texts enter the table only now, so bursts without drafts spend nothing on it.
        """
        scopes = [self._scopes[name] for name in lengths]
        known_tokens = [self._known_tokens.get(name, 0) for name in lengths]
        self._known_tokens.update(lengths)
        new_scopes = sorted(set(scopes) - self._entered_scopes)
        self._entered_scopes = set(scopes)
        earlier = [(scope, ids) for scope in new_scopes for ids in self._history.get(scope)]
        return Drafts(width, np.array(scopes), np.array(known_tokens), earlier)

    def observe(self, width: int, passes: int, tokens: int) -> None:
        """Count that `passes` passes of one request each, at this width, gave `tokens` tokens."""
        self._policy.observe(width, passes, tokens)
        self._passes += passes
        self._drafted += passes * (width - 1)
        self._accepted += tokens - passes

    def take_metrics(self) -> dict[str, float]:
        """Return the share of drafts that were right, and the tokens that a drafting pass gave.

        If nothing was drafted, there is neither.
        """
        if not self._drafted:
            return {}
        metrics = {
            "spec_accept_rate": self._accepted / self._drafted,
            "spec_accept_length": 1 + self._accepted / self._passes,
        }
        self._passes = 0
        self._drafted = 0
        self._accepted = 0
        return metrics
