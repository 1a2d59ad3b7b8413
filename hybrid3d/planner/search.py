"""Chooses the parallel sizes, offloads and token budgets that the user has left out."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import product
from math import gcd, inf
from typing import Any

from hybrid3d.config import Config
from hybrid3d.config.defaults import Choices, is_left_out
from hybrid3d.config.keys import ACTOR, REF, ROLE_KEYS, TEACHER
from hybrid3d.errors import InputError
from hybrid3d.job.job import Job, resolve
from hybrid3d.job.layouts import (
    CP,
    EP,
    EXPERT_TP,
    GENERATION_DP,
    GENERATION_EP,
    GENERATION_TP,
    PP,
    TP,
)
from hybrid3d.job.role import Role
from hybrid3d.job.roles import Reader, read_model, read_role
from hybrid3d.parallel_state.cluster import GIB, Cluster
from hybrid3d.planner.estimate import (
    OPTIMIZER_OFFLOAD,
    PARAM_OFFLOAD,
    Estimate,
    estimate,
    gpu_advice,
    host_advice,
)
from hybrid3d.planner.load import Load, load_of
from hybrid3d.planner.precision import check_training_precision
from hybrid3d.runs.fallbacks import Fallbacks

Settings = dict[str, Any]  # values by dotted config key
BUDGET = "ppo_max_token_len_per_gpu"
# The actor's and the critic's token budgets, largest first. The steps between them are small, as
# a micro-batch that is too short leaves the GPU waiting for the host.
BUDGETS = [(16384, 32768), *((1024 * n, 1024 * n) for n in (16, 12, 10, 8, 6, 4, 3, 2))]
FROZEN_OFFLOADS = [f"{key}.{PARAM_OFFLOAD}" for key in (REF, ROLE_KEYS["reward_model"], TEACHER)]
OFFLOADS = [  # in the order in which they are turned on
    *FROZEN_OFFLOADS,
    f"critic.{PARAM_OFFLOAD}",
    f"critic.{OPTIMIZER_OFFLOAD}",
    f"{ACTOR}.{OPTIMIZER_OFFLOAD}",
]
MARGIN = 0.97  # the fraction of a GPU's memory that the search may fill


def _preference(found: Estimate) -> tuple[bool, bool, float]:
    """Return a sort key that puts the best estimate first.

    Jobs that fit both GPU and host memory come first, and then those that fit only the GPUs, each
    by step time. The rest follow by peak GPU memory.
    """
    return not found.fits_gpu, not found.fits, found.step_seconds if found.fits_gpu else found.peak


class Search:
    """Tries values for the keys that a config leaves out."""

    def __init__(self, config: Config, cluster: Cluster, load: Load, read: Reader = read_model):
        self.cluster = cluster
        self.load = load
        self._config = config
        self._choices = Choices(config)
        read_once = cache(lambda name: read_role(config, name, read))
        self._read: Reader = lambda name, *_: read_once(name)  # No candidate changes a model.
        self._fallbacks = Fallbacks(config)

    def job_with(self, settings: Settings) -> Job:
        """Return the job that these settings give."""
        config = self._choices.config_with(settings)
        return resolve(config, self.cluster.ranks, self._read, self._fallbacks)

    def _estimate(self, settings: Settings) -> Estimate:
        return estimate(self.job_with(settings), self.cluster, self.load, MARGIN)

    def choose(self) -> tuple[Job, Settings]:
        """Return the job to run, and the settings that were chosen for it.

        The defaults win if they fit. Otherwise the fastest settings that fit do, or failing that,
        those that need the least memory.
        """
        defaults = []
        with suppress(InputError):
            defaults = [(Settings(), self._estimate({}))]
        if defaults and defaults[0][1].fits:
            return self.job_with({}), {}
        best = self.ranked()[:1]
        if not best or (defaults and defaults[0][1].fits_gpu and not best[0][1].fits):
            return self.job_with({}), {}  # no choice helps with the host's memory
        settings, found = best[0]
        if not found.fits_gpu:
            settings = self._without_useless_offloads(settings, found)
        return self.job_with(settings), settings

    def _without_useless_offloads(self, settings: Settings, leanest: Estimate) -> Settings:
        """Leave out each offload that frees nothing in a phase that lacks memory."""
        room = MARGIN * self.cluster.card.memory
        for offload in reversed(OFFLOADS):
            fewer = {key: value for key, value in settings.items() if key != offload}
            phases = self._estimate(fewer).memory.items()
            if all(own.total() <= max(room, leanest.memory[name].total()) for name, own in phases):
                settings = fewer
        return settings

    def ranked(self) -> list[tuple[Settings, Estimate]]:
        """Return every legal layout with its best token budgets and offloads, and its estimate.

        Those that fit come first, sorted by step time. Layouts that leave too few ranks for the
        configured CP count only if all do.
        """
        whole_cp, reduced_cp = list[tuple[Settings, Estimate]](), list[tuple[Settings, Estimate]]()
        for layout in self._layouts():
            with suppress(InputError):
                reduced = any(role.cp_is_reduced for role in self.job_with(layout).roles.values())
                (reduced_cp if reduced else whole_cp).append(self._best_for(layout))
        return sorted(whole_cp or reduced_cp, key=lambda each: _preference(each[1]))

    def _left_out(self, settings: Settings) -> Settings:
        """Keep only the settings whose keys the user has not set."""
        return {key: value for key, value in settings.items() if is_left_out(self._config, key)}

    def _layouts(self) -> Iterator[Settings]:
        """Yield each distinct choice of the parallel sizes that the user has left out."""
        ranks, config = self.cluster.ranks, self._config
        model = read_role(config, "actor", self._read)[1]
        num_experts = model.moe.num_experts if model.moe else 1
        num_heads = gcd(*(layer.mixer.num_attention_heads for layer in model.layer_counts))
        has_experts = {ACTOR: True}  # by role's section; a dense actor's EP is always 1
        for name, section in (
            ("critic", config.critic),
            ("reward_model", config.reward.reward_model),
        ):
            if section.enable:
                spec = read_role(config, name, self._read)[1]
                has_experts[ROLE_KEYS[name]] = bool(spec.moe)
        if teachers := config.distillation.teachers:
            has_experts[TEACHER] = all(read_role(config, t, self._read)[1].moe for t in teachers)
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        seen = set()
        # CP is slower than DP unless a rank would otherwise hold more than its token budget.
        cp_sizes = [n for n in divisors if n == 1 or self.load.length / n > BUDGETS[0][0] / 2]
        for tp, cp, pp, ep in product(
            [n for n in divisors if n <= self.cluster.ranks_per_node and num_heads % n == 0],
            cp_sizes,
            [n for n in divisors if n <= model.num_layers],
            [n for n in divisors if num_experts % n == 0],
        ):
            if ranks % (max(tp * cp, ep) * pp):
                continue
            layout: Settings = {}
            for key, with_experts in has_experts.items():
                layout |= {f"{key}.{TP}": tp, f"{key}.{CP}": cp, f"{key}.{PP}": pp}
                if with_experts:
                    layout |= {f"{key}.{EP}": ep, f"{key}.{EXPERT_TP}": 1 if ep > 1 else None}
            for generation in self._generation_layouts(divisors, num_heads, num_experts, ep):
                choice = self._left_out(layout | generation)
                if (items := tuple(choice.items())) not in seen:
                    seen.add(items)
                    yield choice

    def _generation_layouts(
        self, divisors: list[int], num_heads: int, num_experts: int, training_ep: int
    ) -> Iterator[Settings]:
        """Yield each generation TP with experts of its own, and sharing them as training does."""
        config = self._config
        if not config.generates:
            yield {}
            return
        sizes = [n for n in divisors if n <= 64 and num_heads % n == 0]
        given = [config.rollout.tensor_model_parallel_size]
        for tp in sizes if is_left_out(config, GENERATION_TP) else given:
            shared = training_ep
            if not is_left_out(config, GENERATION_DP):
                shared = tp * config.rollout.data_parallel_size
            yield {GENERATION_TP: tp, GENERATION_EP: tp if num_experts % tp == 0 else 1}
            if tp < shared and tp <= self.cluster.ranks_per_node and num_experts > 1:
                yield {GENERATION_TP: tp, GENERATION_EP: shared}

    def _best_for(self, layout: Settings) -> tuple[Settings, Estimate]:
        """Return a layout with the fastest token budgets and offloads that fit, and its estimate.

        If none fit, it gets those that need the least GPU memory.
        """

        @cache
        def tried(budgets: tuple[int, int], offloads: int) -> tuple[Settings, Estimate]:
            keys = f"{ACTOR}.{BUDGET}", f"critic.{BUDGET}"
            more = dict(zip(keys, budgets, strict=True)) | dict.fromkeys(OFFLOADS[:offloads], True)
            settings = layout | self._left_out(more)
            return settings, self._estimate(settings)

        def largest_fitting(offloads: int) -> tuple[Settings, Estimate]:
            place = bisect_left(
                BUDGETS, True, key=lambda budgets: tried(budgets, offloads)[1].fits_gpu
            )
            return tried(BUDGETS[place], offloads)

        fitting = [leanest := tried(BUDGETS[-1], len(OFFLOADS))]
        for offloads in 0, len(FROZEN_OFFLOADS), len(OFFLOADS) - 1, len(OFFLOADS):
            if leanest[1].fits_gpu and tried(BUDGETS[-1], offloads)[1].fits_gpu:
                fitting.append(largest_fitting(offloads))
        return min(reversed(fitting), key=lambda f: (_preference(f[1]), len(f[0])))


def plan_for_training(config: Config, cluster: Cluster, notices: list[str], read: Reader) -> Job:
    """Return the job that fits the cluster's GPUs best, and add what was chosen to `notices`.

    The estimate assumes that every sample reaches the length limits, which few do. So a job is
    refused only if it would not fit even without activations, and otherwise gets a warning.
    """
    check_training_precision(config, cluster.card)
    notices.extend(cluster.card.notices)
    if cluster.card.memory == inf:
        return resolve(config, cluster.ranks, read)
    job, settings = Search(config, cluster, load := load_of(config), read).choose()
    if settings:
        notices.append(f"chosen to fit the GPUs: {' '.join(as_overrides(job.roles, settings))}")
    if not (found := estimate(job, cluster, load)).fits_host:
        notices.append(
            f"at full lengths the job needs about {found.host.total() / GIB:.0f} GiB of a node's "
            f"{cluster.host_memory / GIB:.0f} in host memory: "
            f"{'; or '.join(host_advice(job, cluster, found))} (see `hybrid3d plan`)"
        )
    if found.fits_gpu:
        return job
    needs = f"{found.peak / GIB:.0f} GiB of the GPU's {cluster.card.memory / GIB:.0f}"
    advice = f"{'; or '.join(gpu_advice(job, cluster, found))} (see `hybrid3d plan`)"
    fixed = max(p.total() - p["activations"] - p["other"] for p in found.memory.values())
    if fixed > cluster.card.memory:
        raise InputError(f"the job does not fit, as it needs about {needs}: {advice}")
    notices.append(f"at full lengths the job may not fit, as it needs about {needs}: {advice}")
    return job


def as_overrides(roles: Mapping[str, Role], settings: Settings) -> list[str]:
    """Write settings as `key=value` overrides, leaving out those that have no effect on the job."""
    budgets = {ROLE_KEYS[role.name]: role.update_budget for role in roles.values()}
    absent = tuple(key for key in ROLE_KEYS.values() if key not in budgets)
    idle = tuple(f"{key}.{BUDGET}" for key, each in budgets.items() if each and each.sequences)
    return [
        f"{key}={str(value).lower()}"
        for key, value in settings.items()
        if not key.startswith(absent + idle)
        and value is not None
        and (value is True or value > 1 or key.endswith(EXPERT_TP))
    ]
