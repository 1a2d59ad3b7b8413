"""Makes one trajectory of a loop's outputs, and checks that its trained tokens were sampled."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hybrid3d.agents.loops import AgentLoopOutput
from hybrid3d.batch.segments import SegmentTokens
from hybrid3d.batch.trajectory import Segment, Trajectory
from hybrid3d.batch.tree import Inputs, Tree, common_length
from hybrid3d.batch.turn import Tokens, Turn
from hybrid3d.errors import StepError
from hybrid3d.vision.image import Images, between, first_difference, moved


def cache_hits(turns: Sequence[Turn]) -> dict[str, int]:
    """Count the tokens that turns repeat from the turn before, and the cached ones among them."""
    repeated = 0
    cached = 0
    for before, turn in pairwise(turns):
        same = common_length(before.all_ids, turn.prompt_ids)
        same = int(min(same, first_difference(before.images, turn.images)))
        repeated += same
        cached += min(same, turn.cached_tokens)
    return {"repeated_tokens": repeated, "cached_tokens": cached}


def outputs_of(turns: Sequence[Turn]) -> list[AgentLoopOutput]:
    """Return sampled turns as outputs, in the order of their last turns.

    A turn joins an output if its context begins with all of that output's ids and images.
    """
    chains: list[list[Turn]] = []
    for turn in turns:
        chain = next((each for each in reversed(chains) if _extends(turn, each[-1])), [])
        chains = [each for each in chains if each is not chain]
        chains.append([*chain, turn])
    return [_output_of(chain) for chain in chains]


def _extends(turn: Turn, earlier: Turn) -> bool:
    return begins_with(turn.prompt_ids, turn.images, earlier.all_ids, earlier.images)


def begins_with(ids: np.ndarray, images: Images, start: np.ndarray, its_images: Images) -> bool:
    """Tell whether a sequence begins with the ids in `start`, and has the same images there."""
    return np.array_equal(ids[: len(start)], start) and between(images, 0, len(start)) == its_images


def _output_of(chain: list[Turn]) -> AgentLoopOutput:
    ids = chain[-1].all_ids
    mask = np.zeros(len(ids), int)
    for turn in chain:
        mask[len(turn.prompt_ids) :][: turn.length] = 1
    start = len(chain[0].prompt_ids)
    return AgentLoopOutput(
        prompt_ids=ids[:start].tolist(),
        response_ids=ids[start:].tolist(),
        response_mask=mask[start:].tolist(),
        multi_modal_data={"images": [each.image for each in chain[-1].images]},
    )


def images_of(output: AgentLoopOutput, turns: Sequence[Turn]) -> Images:
    """Return the images that an output's tokens were sampled after. Later ones affect no loss.

    Turns may have equal ids and other images. Then the handles in `multi_modal_data` decide.
    """
    if not any(turn.images for turn in turns):
        return ()
    ids = np.array(output.prompt_ids + output.response_ids, np.int32)
    own = [turn for turn in turns if common_length(turn.all_ids, ids) > len(turn.prompt_ids)]
    if named := (output.multi_modal_data or {}).get("images"):
        own = [x for x in own if [each.image for each in x.images] == named[: len(x.images)]]
    images = max((turn.images for turn in own), key=len, default=())
    if not named and any(turn.images != images[: len(turn.images)] for turn in own):
        raise StepError(
            "its ids were sampled after different images; name its own in multi_modal_data"
        )
    return images


def assemble(
    into: Trajectory, outputs: Sequence[AgentLoopOutput], turns: Sequence[Turn], limit: int
) -> tuple[list[Segment], Tree | None]:
    """Give `into` the outputs' prompt, tokens, images and experts.

    It returns the later segments, and their tree with the first sequence. Each output is cut to
    the response limit, and to `limit` with its prompt.
    """
    trained = {turn: np.zeros(turn.length, bool) for turn in turns}
    sequences = [_sequence(into, output, trained, limit) for output in outputs]
    first, *later = [each for each in sequences if each.tokens.mask.any()] or sequences[-1:]
    parts = [first.tokens]
    routings = [] if first.routing is None else [first.routing]
    segments = []
    end = len(first.prompt_ids) + len(first.tokens.ids)
    prompt_images = between(first.images, 0, len(first.prompt_ids))
    added_images = first.images[len(prompt_images) :]
    for prompt_ids, tokens, routing, images in later:
        size = len(prompt_ids)
        added_images += moved(images, end)
        end += size + len(tokens.ids)
        versions = tokens.versions[:1].repeat(size)
        parts.append(Tokens(prompt_ids, np.zeros(size, bool), np.zeros(size, np.float32), versions))
        parts.append(tokens)
        if routing is not None:  # The last token of the segment before has no experts.
            routings += [np.full_like(routing[:1], -1), routing]
        segments.append(Segment(int(prompt_ids[0]), size, len(tokens.ids), int(tokens.mask.sum())))
    if not np.array_equal(first.prompt_ids, into.prompt.ids) or prompt_images != into.prompt.images:
        into.prompt = into.prompt._replace(ids=first.prompt_ids.copy(), images=prompt_images)
    into.images = added_images
    into.set_tokens(Tokens.joined(parts))
    into.routing = np.concatenate(routings) if routings else None
    return segments, Tree.of(list(map(_inputs, [first, *later]))) if later else None


def _inputs(sequence: SegmentTokens) -> Inputs:
    ids = np.concatenate([sequence.prompt_ids, sequence.tokens.ids])
    return Inputs(ids[:-1], sequence.routing, sequence.images)


def _sequence(
    slot: Trajectory, output: AgentLoopOutput, trained: dict[Turn, np.ndarray], limit: int
) -> SegmentTokens:
    """Return an output as a sequence, with what was recorded when its tokens were sampled.

    `trained` marks each turn's tokens that earlier outputs train, and gets this one's too.
    """
    turns = list(trained)
    start = len(output.prompt_ids)
    if not start:
        raise StepError("its output needs prompt_ids")
    if len(output.response_mask) != len(output.response_ids) or {*output.response_mask} - {0, 1}:
        raise StepError("its response_mask must have a 0 or a 1 for each of its response_ids")
    end = max(start, min(start + slot.sampling.max_tokens, limit))
    ids = np.array(output.prompt_ids + output.response_ids, np.int32)[:end]
    mask = np.array([0] * start + output.response_mask, bool)[:end]
    log_probs = np.zeros(len(ids), np.float32)
    versions = np.full(len(ids), -1, np.int32)
    routing = None
    images = images_of(output, turns)
    if any(each.start < start < each.end for each in images):
        raise StepError("its prompt_ids end within an image")
    matches: list[tuple[Turn, int]] = []
    for turn in turns:
        context = len(turn.prompt_ids)
        same = common_length(turn.all_ids, ids)
        if same > context and turn.images == between(images, 0, context):
            matches.append((turn, same))
            log_probs[context:same] = turn.tokens.log_probs[: same - context]
            versions[context:same] = turn.tokens.versions[: same - context]
            if turn.routing is not None:
                routing = _with_routing(routing, turn.routing[: same - 1], len(ids) - 1)
    if len(unsampled := np.flatnonzero(mask & (versions < 0))):
        raise StepError(
            f"response token {unsampled[0] - start} has a mask of 1, but was not sampled after the "
            "ids and images before it; keep the ids that generate returns, and mask those that you "
            "add"
        )
    mask = _not_yet_trained(mask, matches, trained)
    # A token that is not trained takes the version of the trained one before it.
    kept = np.flatnonzero(mask)
    versions = versions[kept[np.maximum(mask.cumsum() - 1, 0)]] if len(kept) else 0 * versions
    tokens = Tokens(ids, mask, np.where(mask, log_probs, 0), versions)
    # Nothing after a cut is trained.
    whole = tuple(each for each in images if each.end <= len(ids))
    return SegmentTokens(ids[:start], tokens.between(start, len(ids)), routing, whole)


def _not_yet_trained(
    mask: np.ndarray, matches: list[tuple[Turn, int]], trained: dict[Turn, np.ndarray]
) -> np.ndarray:
    """Return a mask without the sampled tokens that another branch already trains.

    `matches` has the turns that a sequence repeats, and where it leaves each. Two turns may have
    sampled the same from one context, and then each counts. One that only began alike does not.
    """
    furthest: dict[int, int] = {}
    for turn, end in matches:
        start = len(turn.prompt_ids)
        furthest[start] = max(end, furthest.get(start, 0))
    kept = np.zeros_like(mask)
    for turn, end in sorted(matches, key=lambda match: -match[1]):
        start = len(turn.prompt_ids)
        if end in (furthest[start], start + turn.length):
            marks = trained[turn][: end - start]
            new = mask[start:end] & ~kept[start:end] & ~marks
            marks |= new
            kept[start:end] |= new
    return kept


def _with_routing(known: np.ndarray | None, recorded: np.ndarray, positions: int) -> np.ndarray:
    """Add a turn's experts to a sequence's. A token keeps those that it was first computed with."""
    if known is None:
        known = np.full((positions, *recorded.shape[1:]), -1, recorded.dtype)
    start = known[: len(recorded)]
    start[:] = np.where(start < 0, recorded, start)
    return known
