"""Choosing the sizes, offloads and token budgets that the user has left out."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

from hybrid3d.config import Config
from hybrid3d.config.defaults import fill_in, is_left_out
from hybrid3d.config.keys import ACTOR, PATH_KEYS, REF, ROLE_KEYS, ROLLOUT
from hybrid3d.errors import InputError
from hybrid3d.job.job import Job, resolve
from hybrid3d.job.roles import Reader, read_model
from hybrid3d.parallel_state.cluster import GIB, Cluster
from hybrid3d.planner import memory, timing
from hybrid3d.planner.sizes import Load, generation_shard
from hybrid3d.runs.fallbacks import Fallbacks

Settings = dict[str, Any]
SIZES = [
    f"megatron.{kind}_parallel_size"
    for kind in ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
]
BUDGET = "ppo_max_token_len_per_gpu"
# Of the actor and the critic. The steps are small, as a short micro-batch waits for the host.
BUDGETS = [(16384, 32768), *((1024 * n, 1024 * n) for n in (16, 12, 10, 8, 6, 4, 3, 2))]
FROZEN = [f"{key}.megatron.param_offload" for key in (REF, ROLE_KEYS["reward_model"])]
OPTIMIZERS = [f"{key}.megatron.optimizer_offload" for key in ("critic", ACTOR)]
OFFLOADS = [*FROZEN, "critic.megatron.param_offload", *OPTIMIZERS]  # in the order they are tried
MARGIN = 0.97  # of the card, which a choice may fill


class Estimate(NamedTuple):
    memory: dict[str, memory.Bytes]
    seconds: dict[str, float]
    fits: bool

    @property
    def peak(self) -> int:
        return max(phase.total() for phase in self.memory.values())

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())


def load_of(config: Config, prompt: int | None = None, response: int | None = None) -> Load:
    """At the limits, unless typical lengths are given."""
    data = config.data
    for name, typical in ("prompt", prompt), ("response", response):
        if (typical or 0) > (limit := getattr(data, f"max_{name}_length")):
            raise InputError(f"--{name}-tokens {typical} is over data.max_{name}_length={limit}")
    lengths = prompt or data.max_prompt_length, response or data.max_response_length
    return Load(data.train_batch_size, config.rollout.n, *lengths)


def estimate(job: Job, cluster: Cluster, load: Load, margin: float = 1) -> Estimate:
    """At the budgets as set: if a fallback's cut counted, the search would raise them again."""
    phases, card = memory.fullest(job, cluster.card, load), cluster.card
    fits = all(
        each.total() <= card.memory * (1 if name == "generation" else margin)
        for name, each in phases.items()
    )
    fits &= not _weights_pass_the_utilization(job, cluster)
    return Estimate(phases, timing.step(job, cluster, load, phases["generation"]["kv_cache"]), fits)


def _weights_pass_the_utilization(job: Job, cluster: Cluster) -> bool:
    rollout = job.config.rollout
    shard = memory.item_bytes(job) * generation_shard(job.actor.model, job.generation, 0)
    by_share = "kv_cache_memory_bytes" not in rollout.engine_kwargs.vllm
    return by_share and shard >= rollout.gpu_memory_utilization * cluster.card.memory


class Search:
    """Tries settings on the config itself, which is left with the last that were tried."""

    def __init__(self, config: Config, cluster: Cluster, load: Load, read: Reader = read_model):
        self.config, self.cluster, self.load, self._read = config, cluster, load, cache(read)
        self._fallbacks = Fallbacks(config)

    def apply(self, settings: Settings) -> Job:
        fill_in(self.config, settings)
        return resolve(self.config, self.cluster.ranks, self._read, self._fallbacks)

    def choose(self) -> tuple[Job, Settings]:
        """The plain defaults if they fit; else the fastest that does, or the nearest to it."""
        with suppress(InputError):
            if estimate(job := self.apply({}), self.cluster, self.load, MARGIN).fits:
                return job, {}
        settings = next((settings for settings, _ in self.ranked()), {})
        return self.apply(settings), settings

    def ranked(self) -> list[tuple[Settings, Estimate]]:
        """Each legal layout with its best budget and offloads: those that fit, fastest first."""
        found = []
        for layout in self._layouts():
            with suppress(InputError):
                found.append(self._best_for(layout))
        return sorted(
            found, key=lambda f: (not f[1].fits, f[1].step_seconds if f[1].fits else f[1].peak)
        )

    def _own(self, settings: Settings) -> Settings:
        return {key: value for key, value in settings.items() if is_left_out(self.config, key)}

    def _layouts(self) -> Iterator[Settings]:
        ranks, config = self.cluster.ranks, self.config
        model = self._read("actor", config.model.path, "tokens")[1]
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        experts = model.moe.experts if model.moe else 1
        keys = {ACTOR: SIZES}
        for name, on in ("critic", config.critic), ("reward_model", config.reward.reward_model):
            if on.enable:
                its = self._read(name, attrgetter(PATH_KEYS[name])(config), "scalar")[1]
                keys[ROLE_KEYS[name]] = SIZES if its.moe else SIZES[:2]
        seen = []
        for tp, pp, ep, generating in product(
            [n for n in divisors if n <= self.cluster.ranks_per_node and model.heads % n == 0],
            [n for n in divisors if n <= model.layers],
            [n for n in divisors if experts % n == 0],
            [n for n in divisors if n <= 64 and model.heads % n == 0],
        ):
            sizes = tp, pp, ep, 1 if ep > 1 else None
            layout = {
                f"{key}.{name}": size
                for key, names in keys.items()
                for name, size in zip(names, sizes, strict=False)
            }
            layout[f"{ROLLOUT}.tensor_model_parallel_size"] = generating
            layout[f"{ROLLOUT}.expert_parallel_size"] = (
                generating if experts % generating == 0 else 1
            )
            if ranks % (max(tp, ep) * pp) == 0 and (own := self._own(layout)) not in seen:
                seen.append(own)
                yield own

    def _best_for(self, layout: Settings) -> tuple[Settings, Estimate]:
        @cache
        def tried(budgets: tuple[int, int], offloads: int) -> tuple[Settings, Estimate]:
            keys = f"{ACTOR}.{BUDGET}", f"critic.{BUDGET}"
            more = dict(zip(keys, budgets, strict=True)) | dict.fromkeys(OFFLOADS[:offloads], True)
            settings = layout | self._own(more)
            return settings, estimate(self.apply(settings), self.cluster, self.load, MARGIN)

        def largest_fitting(offloads: int) -> tuple[Settings, Estimate]:
            place = bisect_left(BUDGETS, True, key=lambda budgets: tried(budgets, offloads)[1].fits)
            return tried(BUDGETS[place], offloads)

        fitting = [leanest := tried(BUDGETS[-1], len(OFFLOADS))]
        for offloads in 0, len(FROZEN), len(OFFLOADS) - 1, len(OFFLOADS):
            if leanest[1].fits and tried(BUDGETS[-1], offloads)[1].fits:
                fitting.append(largest_fitting(offloads))
        return min(reversed(fitting), key=lambda f: (f[1].step_seconds, len(f[0])))


def cures(job: Job, cluster: Cluster, found: Estimate) -> list[str]:
    """What to change in a job that does not fit, by what fills its fullest phase."""
    phase, parts = max(found.memory.items(), key=lambda each: each[1].total())
    if _weights_pass_the_utilization(job, cluster) and parts.total() <= cluster.card.memory:
        return [f"raise {ROLLOUT}.tensor_model_parallel_size or {ROLLOUT}.gpu_memory_utilization"]
    over, role = parts.total() - cluster.card.memory, job.roles.get(phase.split()[0], job.actor)
    updating, key = phase.endswith("update"), ROLE_KEYS[role.name]
    options = [
        (parts["activations"] * (phase != "generation"), f"lower the token budget under {key}"),
        (
            parts["activations"] * (updating and not role.recompute),
            "set actor_rollout_ref.model.enable_gradient_checkpointing=true",
        ),
        (parts["reference"] * (role.name != "ref"), f"set {REF}.megatron.param_offload=true"),
        (parts["optimizer"] * (phase != "actor update"), f"set {OPTIMIZERS[1]}=true"),
        (parts["critic"] * (role.name != "critic"), f"set {OPTIMIZERS[0]}=true"),
        (parts["weights"] * (phase == "generation"), f"raise {ROLLOUT}.tensor_model_parallel_size"),
    ]
    useful = [text for size, text in sorted(options, reverse=True) if size > max(over / 2, GIB)]
    sizes_open = all(is_left_out(job.config, f"{ACTOR}.{size}") for size in SIZES[:2])
    last = (
        f"use more than {cluster.ranks} GPUs" if sizes_open else "raise TP or PP, or use more GPUs"
    )
    return [*useful, last]


def plan_for_training(config: Config, cluster: Cluster, notices: list[str], read: Reader) -> Job:
    """Lengths are taken at their limits, so only what no micro-batch could save is refused."""
    job, settings = Search(config, cluster, load := load_of(config), read).choose()
    if settings:
        notices.append(f"chosen to fit the GPUs: {' '.join(as_overrides(job, settings))}")
    if (found := estimate(job, cluster, load)).fits:
        return job
    needs = f"{found.peak / GIB:.0f} GiB of the GPU's {cluster.card.memory / GIB:.0f}"
    advice = f"{'; or '.join(cures(job, cluster, found))} (see `hybrid3d plan`)"
    fixed = max(p.total() - p["activations"] - p["other"] for p in found.memory.values())
    if fixed > cluster.card.memory:
        raise InputError(f"the job does not fit, as it needs about {needs}: {advice}")
    notices.append(f"at full lengths the job may not fit, as it needs about {needs}: {advice}")
    return job


def as_overrides(job: Job, settings: Settings) -> list[str]:
    """Without those that change nothing."""
    absent = tuple(key for name, key in ROLE_KEYS.items() if name not in job.roles)
    budgets = {ROLE_KEYS[name]: role.update_budget for name, role in job.roles.items()}
    idle = tuple(f"{key}.{BUDGET}" for key, each in budgets.items() if each and each.sequences)
    return [
        f"{key}={str(value).lower()}"
        for key, value in settings.items()
        if not key.startswith(absent + idle)
        and value is not None
        and (value is True or value > 1 or key.endswith(SIZES[3]))
    ]
