"""PPO and GRPO written out plainly: transformers in fp32, one process, a sequence at a time.

It shares no code with hybrid3d, and reads only the values of its config.
"""

import json
import math
import re
import statistics
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import transformers

from tests import ranks


def from_pretrained(folder, **options):
    """Load a model as the class that its config.json names."""
    config = json.loads(Path(folder, "config.json").read_text())
    if config["model_type"] == "kimi_k2":  # which transformers knows only as DeepSeek-V3
        options["config"] = transformers.DeepseekV3Config(**config | {"model_type": "deepseek_v3"})
    return getattr(transformers, config["architectures"][0]).from_pretrained(folder, **options)


def load(folder, **overrides):
    return from_pretrained(folder, dtype=torch.float32, **overrides).eval()


TOWER = re.compile(r"\.(visual|vision_tower|multi_modal_projector|vision_model|connector)\.")


def _adapters_by_expert(model, wrapper, layer, kind, values):
    """Cut PEFT's A or B of stacked experts as its `get_delta_factors` does."""
    count, names = wrapper.num_experts, [wrapper.parameter_name]
    if names == ["gate_up_proj"] and model.config.model_type != "gpt_oss":
        names = ["gate_proj", "up_proj"]
    if "lora_A" in kind:
        each = enumerate(values.chunk(count))
        return {f"{layer}.experts.{index}.{names[0]}.lora_A.weight": a for index, a in each}
    return {
        f"{layer}.experts.{index}.{name}.lora_B.weight": part.contiguous()
        for index, b in enumerate(values.unflatten(1, (-1, count)).unbind(2))
        for name, part in zip(names, b.chunk(len(names)), strict=True)
    }


def as_stored(model, value=lambda parameter: parameter.data):
    """Something of each parameter that is used, with a matrix for each expert."""
    tensors = {}
    for full_name, parameter in model.named_parameters():
        if TOWER.search(full_name) and not getattr(model, "sees_images", False):
            continue
        if not parameter.requires_grad:  # under LoRA
            continue
        name = re.sub(r"\.(language|text)_model\.", ".", full_name).replace(".default.", ".")
        name = name.removeprefix("base_model.model.")
        layer, _, kind = name.rpartition(".experts.")
        if layer and "lora_" in kind:
            wrapper = model.get_submodule(full_name.rpartition(".lora_")[0])
            tensors |= _adapters_by_expert(model, wrapper, layer, kind, value(parameter))
            continue
        for index, expert in enumerate(value(parameter) if layer else []):
            if model.config.model_type == "gpt_oss":
                own = kind.replace("_bias", ".bias") if "_bias" in kind else f"{kind}.weight"
                tensors[f"{layer}.experts.{index}.{own}"] = expert.t().contiguous()
                continue
            names = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            parts = zip(names, expert.chunk(len(names)), strict=True)
            tensors |= {f"{layer}.experts.{index}.{each}.weight": part for each, part in parts}
        tensors |= {} if layer else {name: value(parameter)}
    return tensors


def log_probs_and_entropy(model, prompt, response, temperature=1.0):
    ids = torch.tensor([[*prompt, *response]])
    logits = model(ids).logits[0, len(prompt) - 1 : -1] / temperature
    everything = logits.log_softmax(-1)
    chosen = everything.gather(1, ids[0, len(prompt) :, None])[:, 0]
    return chosen, -(everything.exp() * everything).sum(-1)


def routers(model):
    return [
        each for name, each in model.named_modules() if name.endswith(("mlp.gate", "mlp.router"))
    ]


@contextmanager
def routing(model, choices):
    """Each router takes its entry of `choices`, or makes one if there is none."""

    def hook(router, _, output):
        logits, chosen = output[0], choices.setdefault(router, output[2])
        scale = getattr(router, "routed_scaling_factor", None)
        weights = (logits.sigmoid() if scale else logits.softmax(-1)).gather(1, chosen)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights * (scale or 1), chosen

    with ExitStack() as stack:
        for router in routers(model) if choices is not None else []:
            stack.enter_context(router.register_forward_hook(hook))
        yield


class Critic(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
        self.score = torch.nn.Linear(self.model.config.hidden_size, 1)
        self.score.weight.data.zero_()
        self.score.bias.data.zero_()

    def forward(self, prompt, response):
        hidden = self.model(torch.tensor([[*prompt, *response]])).last_hidden_state
        return self.score(hidden[0, len(prompt) - 1 : -1])[:, 0]


def reward_model_score(folder, chat, last=10**6):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, return_tensors="pt"
    )
    return model(inputs["input_ids"][:, -last:]).logits.item()


def kl(kind, log_prob, ref):
    x = log_prob - ref
    if kind in ("low_var_kl", "k3"):
        y = (-x).clamp(-20, 20)
        return (y.exp() - y - 1).clamp(-10, 10)
    return {"kl": x, "k1": x, "abs": x.abs(), "mse": x * x / 2, "k2": x * x / 2}[kind]


def aggregate(mode, terms, scale):
    if mode == "token-mean":
        return sum(each.sum() for each in terms) / sum(len(each) for each in terms)
    if mode == "token-sum":
        return sum(each.sum() for each in terms)
    if mode == "seq-mean-token-mean":
        return sum(each.mean() for each in terms) / len(terms)
    total = sum(each.sum() for each in terms) / len(terms)
    return total / scale if mode == "seq-mean-token-sum-norm" else total


def policy_terms(actor, new, old, advantages):
    low, high, mode = (
        1 - actor.clip_ratio_low,
        1 + actor.clip_ratio_high,
        actor.policy_loss.loss_mode,
    )
    terms = []
    for t, a in enumerate(advantages):
        ratio = (new[t] - old[t]).clamp(-20, 20).exp()
        if mode == "gspo":
            ratio = (new[t] - new[t].detach() + (new - old).mean().detach()).clamp(max=10).exp()
        term = max(-a * ratio, -a * ratio.clamp(low, high))
        if mode in ("vanilla", "bypass_mode") and a < 0 and term > -a * actor.clip_ratio_c:
            term = -a * actor.clip_ratio_c + 0 * term
        if mode == "cispo":
            term = -ratio.clamp(low, high).detach() * a * new[t]
        if mode == "gpg":
            term = -a * new[t]
        if mode == "sapo":
            tau = actor.tau_pos if a > 0 else actor.tau_neg
            term = -a * 4 / tau / (1 + (-tau * (ratio - 1)).exp())
        if mode == "geo_mean":  # for a response with one advantage
            bounds = math.exp(-actor.clip_ratio_low), math.exp(actor.clip_ratio_high)
            each = [(min if a > 0 else max)(r, r.clamp(*bounds)) for r in (new - old).exp()]
            term = -a * torch.stack(each).prod() ** (1 / len(each))
        if mode.startswith("dppo"):
            p, q = old[t].double().exp().item(), new[t].double().exp().item()
            kl = p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q))
            bound = actor.clip_ratio_high if a > 0 else actor.clip_ratio_low
            stopped = (q > p) == (a > 0) and (abs(p - q) if mode == "dppo_tv" else kl) > bound
            term = -a * min(ratio.item(), actor.clip_ratio_c) * new[t] * (not stopped)
        terms.append(term)
    return torch.stack(terms)


def whiten(rows):
    flat = [x for row in rows for x in row]
    mean, variance = statistics.fmean(flat), statistics.variance(flat) if len(flat) > 1 else 0
    return [[(x - mean) / math.sqrt(variance + 1e-8) for x in row] for row in rows]


def discounted(row, discount):
    sums, running = [], 0.0
    for x in reversed(row):
        running = x + discount * running
        sums.append(running)
    return sums[::-1]


def estimate(algorithm, rewards, groups, values=None, baselines=None):
    """Advantages and returns, as a list per response."""
    name, gamma = algorithm.adv_estimator.removesuffix("_vectorized"), algorithm.gamma
    if name == "gae":
        raw = [
            discounted(
                [r[t] + gamma * [*v, 0][t + 1] - v[t] for t in range(len(r))], gamma * algorithm.lam
            )
            for r, v in zip(rewards, values, strict=True)
        ]
        pairs = zip(raw, values, strict=True)
        return whiten(raw), [[a + b for a, b in zip(g, v, strict=True)] for g, v in pairs]
    if name == "reinforce_plus_plus":
        returns = [discounted(r, gamma) for r in rewards]
        return whiten(returns), returns
    if name == "remax":
        returns = [discounted(r, 1) for r in rewards]
        return [[x - b for x in r] for r, b in zip(returns, baselines, strict=True)], returns
    advantages = []
    for own, group in zip(rewards, groups, strict=True):
        totals = [sum(r) for r, g in zip(rewards, groups, strict=True) if g == group]
        n = len(totals)
        a = sum(own) - (statistics.mean(totals) if n > 1 else 0)
        if name == "grpo" and algorithm.norm_adv_by_std_in_grpo:
            a /= (statistics.stdev(totals) if n > 1 else 1) + 1e-6
        if name == "rloo" and n > 1:
            a = sum(own) - (sum(totals) - sum(own)) / (n - 1)
        advantages.append([a] * len(own))
    if name == "reinforce_plus_plus_baseline":
        advantages = whiten(advantages)
    if name == "gpg":
        useful = {
            group for group, row in zip(groups, advantages, strict=True) if abs(row[0]) > 1e-12
        }
        scale = len(groups) / max(1, sum(group in useful for group in groups))
        advantages = [[a * scale for a in row] for row in advantages]
    return advantages, advantages


def gdpo(algorithm, samples):
    grpo, totals = algorithm.model_copy(update={"adv_estimator": "grpo"}), [0] * len(samples)
    for key, weight in zip(algorithm.gdpo_reward_keys, algorithm.gdpo_reward_weights, strict=True):
        own, _ = estimate(grpo, [[s[key]] for s in samples], [s["uid"] for s in samples])
        totals = [total + weight * a for total, (a,) in zip(totals, own, strict=True)]
    return whiten([[a] * len(s["old"]) for a, s in zip(totals, samples, strict=True)])


def optimal_token_baseline(model, temperature, samples):
    """A token's weight is the squared norm of its log-prob's gradient in the scaled logits."""
    for s in samples:
        prompt, response = s["prompt_ids"], torch.tensor(s["response_ids"])
        logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
        logits = logits.detach().double().div(temperature).requires_grad_()
        logits.log_softmax(-1).gather(1, response[:, None]).sum().backward()
        s["norms"], s["to go"] = logits.grad.square().sum(1).cumsum(0), discounted(s["rewards"], 1)
    advantages = []
    for s in samples:
        advantages.append([])
        for t, own in enumerate(s["to go"]):
            alive = [x for x in samples if x["uid"] == s["uid"] and len(x["norms"]) > t]
            mean = sum(x["norms"][t] * x["to go"][t] for x in alive) / sum(
                x["norms"][t] for x in alive
            )
            advantages[-1].append(own - mean.item() * (len(alive) > 1))
    return advantages


def accepted(correction, gap):
    """Which of a response's tokens pass rejection sampling. k1 has bounds as LOWER_UPPER."""
    kept, ratio = torch.ones(len(gap)), gap.exp()
    rules = correction.rollout_rs.split(",") if correction.rollout_rs else []
    for rule, bounds in zip(
        rules, (correction.rollout_rs_threshold or "").split(","), strict=False
    ):
        values = {"k1": -gap, "k2": gap**2 / 2, "k3": ratio - 1 - gap}[rule[-2:]]
        values = values if rule.startswith("token") else getattr(values, rule.split("_")[1])()
        if rule.endswith("k1"):
            low, high = map(float, bounds.split("_"))
            kept = kept * (low <= values.exp()) * (values.exp() <= high)
        else:
            kept = kept * (values <= float(bounds))
    return kept


def adamw(model, optim):
    groups = [
        {"params": [p for p in model.parameters() if min(p.dim(), 2) == dim], "weight_decay": decay}
        for dim, decay in ((1, 0.0), (2, optim.weight_decay))
    ]
    return torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, eps=optim.eps)


class Run:
    """Samples are dicts with uid, prompt_ids, response_ids and score, as the dumps have them."""

    def __init__(self, config, actor=None, critic=Critic):
        self.config = config
        self.models = {"actor": actor or load(config.model.path, **config.model.override_config)}
        if config.critic.enable:
            self.models["critic"] = critic(config.critic.model.path)
        self.settings = {"actor": config.actor, "critic": config.critic}
        self.optimizers = {k: adamw(m, self.settings[k].optim) for k, m in self.models.items()}
        self.reference = load(config.model.path, **config.model.override_config)
        self.teachers = {t.key: load(t.model_path) for t in config.distillation.teachers.values()}
        self.kl_coefficient = config.algorithm.kl_ctrl.kl_coef
        self.gradients = {name: [] for name in self.models}
        self.norms, self.advantages = {name: [] for name in self.models}, []
        self.logged = defaultdict(list)  # each update's value of some metrics

    def forward(self, model, sample):
        """Log-probs and entropy of the tokens that the sample's mask, if any, keeps."""
        if "segments" in sample:  # of an episode that rewrote its history
            parts = (self.forward(model, each) for each in sample["segments"])
            return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]
        pair = sample["prompt_ids"], sample["response_ids"]
        # A sample's first pass is on the weights that generated it, and fixes its experts.
        replay = self.config.actor.router_replay.mode == "R3"
        with routing(model, sample.setdefault("experts", {}) if replay else None):
            outputs = log_probs_and_entropy(model, *pair, self.config.rollout.temperature)
        return [each[sample.get("mask", slice(None))] for each in outputs]

    def values(self, sample):
        parts = sample.get("segments", [sample])
        found = (self.models["critic"](s["prompt_ids"], s["response_ids"]) for s in parts)
        return torch.cat([v[s.get("mask", slice(None))] for v, s in zip(found, parts, strict=True)])

    def with_routing(self, samples, choices):
        """`choices` are [tokens, layers, experts] each. The last token's choice affects nothing."""
        for sample, table in zip(samples, map(torch.tensor, choices), strict=True):
            layers = torch.cat([table, table[-1:]]).long().unbind(1)
            sample["experts"] = dict(zip(routers(self.models["actor"]), layers, strict=True))
        return samples

    def step(self, samples):
        algorithm, critic = self.config.algorithm, self.models.get("critic")
        samples, divergences = [dict(sample) for sample in samples], []
        with torch.no_grad():
            for s in samples:
                s["old"], s["ref"] = (
                    self.forward(m, s)[0] for m in (self.models["actor"], self.reference)
                )
                s["values"] = self.values(s) if critic else s["old"]
                rewards = torch.zeros(len(s["old"]), dtype=torch.float64)
                rewards[-1] = s["score"]
                if algorithm.use_kl_in_reward:
                    divergences.append(kl(algorithm.kl_penalty, s["old"], s["ref"]))
                    rewards -= self.kl_coefficient * divergences[-1]
                s["rewards"] = rewards.tolist()
        if divergences and (control := algorithm.kl_ctrl).type == "adaptive":
            error = statistics.fmean(d.mean() for d in divergences) / control.target_kl - 1
            self.kl_coefficient *= 1 + max(-0.2, min(0.2, error)) * len(samples) / control.horizon
        advantages, returns = estimate(
            algorithm,
            [s["rewards"] for s in samples],
            [s["uid"] for s in samples],
            [s["values"].tolist() for s in samples],
            [s.get("baseline") for s in samples],
        )
        if algorithm.adv_estimator == "gdpo":
            advantages = gdpo(algorithm, samples)
        if algorithm.adv_estimator == "optimal_token_baseline":
            temperature = self.config.rollout.temperature
            advantages = optimal_token_baseline(self.models["actor"], temperature, samples)
        self.advantages.append(torch.tensor([a for row in advantages for a in row]))
        for s, own, target in zip(samples, advantages, returns, strict=True):
            s["advantages"], s["returns"] = own, torch.tensor(target)
        self._importance(samples)
        if critic:
            targets, values = (
                torch.cat([s[key] for s in samples]) for key in ("returns", "values")
            )
            unexplained = (targets - values).var() / (targets.var() + 1e-5)
            self.logged["critic/vf_explained_var"].append(1 - unexplained.item())

        uids = list(dict.fromkeys(s["uid"] for s in samples))
        for name, model in self.models.items():
            settings = self.settings[name]
            size, optim, done = (
                settings.ppo_mini_batch_size,
                settings.optim,
                len(self.advantages) - 1,
            )
            for group in self.optimizers[name].param_groups:
                warm = min(1, done / optim.lr_warmup_steps) if optim.lr_warmup_steps > 0 else 1
                group["lr"] = optim.lr_warmup_init + (optim.lr - optim.lr_warmup_init) * warm
            for start in [*range(0, len(uids), size)] * settings.ppo_epochs:
                mini = [s for s in samples if s["uid"] in uids[start : start + size]]
                model.zero_grad()
                (self._actor_loss if name == "actor" else self._critic_loss)(mini).backward()
                self.gradients[name].append(as_stored(model, lambda p: p.grad.clone()))
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.optim.clip_grad)
                self.norms[name].append(norm.item())
                self.optimizers[name].step()

    def _importance(self, samples):
        correction = self.config.algorithm.rollout_correction
        for s in samples:
            s["sampled"] = torch.as_tensor(s.get("rollout_log_probs", s["old"]))
            s["weight"] = self._ratio(s["old"] - s["sampled"])
        mean = torch.cat([s["weight"] for s in samples]).mean()
        for s in samples:
            s["mean weight"] = mean if correction.rollout_is_batch_normalize else 1
            s["weight"] = s["weight"] / s["mean weight"] if correction.rollout_is else 1

    def _ratio(self, gap):
        correction = self.config.algorithm.rollout_correction
        ratio = (gap.sum()[None] if correction.rollout_is == "sequence" else gap).exp()
        if isinstance(bounds := correction.rollout_is_threshold, float):
            return ratio.clamp(max=bounds)
        low, high = map(float, bounds.split("_"))
        return torch.where((ratio < low) | (ratio > high), 0, ratio)

    def _actor_loss(self, mini):
        actor, policy, entropies, divergences, moved = self.config.actor, [], [], [], []
        for s in mini:
            new, entropy = self.forward(self.models["actor"], s)
            correction, old = self.config.algorithm.rollout_correction, s["old"]
            gap = (new.detach() if correction.bypass_mode else old) - s["sampled"]
            if not correction.bypass_mode:
                terms = s["weight"] * policy_terms(actor, new, old, s["advantages"])
            elif correction.loss_type == "ppo_clip":
                terms = policy_terms(actor, new, old := s["sampled"], s["advantages"])
            else:
                old, weight = s["sampled"], self._ratio(gap) / s["mean weight"]
                terms = -weight * torch.tensor(s["advantages"]) * new
            kept = accepted(correction, gap)
            policy.append(kept * terms)
            entropies.append(kept * entropy)
            divergences.append(kept * kl(actor.kl_loss_type, new, s["ref"]))
            moved.append(old - new)
        mode = actor.loss_agg_mode
        scale = actor.loss_scale_factor or self.config.data.max_response_length
        gspo = actor.policy_loss.loss_mode in ("gspo", "sapo", "geo_mean")
        policy_loss = aggregate("seq-mean-token-mean" if gspo else mode, policy, scale)
        self.logged["actor/pg_loss"].append(policy_loss.item())
        self.logged["actor/ppo_kl"].append(torch.cat(moved).mean().item())
        loss = (
            policy_loss
            - actor.entropy_coeff * aggregate(mode, entropies, scale)
            + actor.use_kl_loss * actor.kl_loss_coef * aggregate(mode, divergences, scale)
        )
        if not self.teachers:
            return loss
        own = self.config.distillation.distillation_loss
        taught = aggregate(mode, [self._distillation_terms(s, own) for s in mini], scale)
        self.logged["distillation/loss"].append(taught.item())
        return loss + own.distillation_loss_coef * taught if own.use_task_rewards else taught

    def _distillation_terms(self, sample, own):
        """With several teachers, the sample names its own under `teacher`."""
        prompt, response = sample["prompt_ids"], sample["response_ids"]
        ids, at = torch.tensor([[*prompt, *response]]), slice(len(prompt) - 1, -1)
        teacher = self.teachers[sample.get("teacher")](ids).logits[0, at].log_softmax(-1).detach()
        student = self.models["actor"](ids).logits[0, at] / self.config.rollout.temperature
        student, values = student.log_softmax(-1), []
        for t, token in enumerate(response):
            if own.loss_mode == "forward_kl_topk":
                best = teacher[t, : student.shape[1]].topk(own.topk).indices
                p, q = (
                    x[t, best].clamp(min=own.log_prob_min_clamp or -1e9) for x in (teacher, student)
                )
                value = (p.exp() * (p - q)).sum().clamp(min=0)
            else:
                value = kl(own.loss_mode, student[t, token], teacher[t, token])
            values.append(value.clamp(-(bound := own.loss_max_clamp or 1e9), bound))
        if not own.use_policy_gradient:
            return torch.stack(values)
        clips = {"clip_ratio_low": own.clip_ratio_low, "clip_ratio_high": own.clip_ratio_high}
        new, advantages = student[range(len(response)), response], [-v.item() for v in values]
        return policy_terms(
            self.config.actor.model_copy(update=clips), new, sample["old"], advantages
        )

    def _critic_loss(self, mini):
        settings, terms = self.config.critic, []
        for s in mini:
            values = self.values(s)
            moved = (values - s["values"]).clamp(
                -settings.cliprange_value, settings.cliprange_value
            )
            errors = (values - s["returns"]) ** 2, (s["values"] + moved - s["returns"]) ** 2
            terms.append(torch.maximum(*errors) / 2)
        loss = aggregate(settings.loss_agg_mode, terms, self.config.data.max_response_length)
        self.logged["critic/vf_loss"].append(loss.item())
        return loss


def logits(model):
    return model(torch.arange(20)[None]).logits


def assert_same_gradients(recorded_by_rank, expected, tolerance=1e-4):
    """Each tensor of each update, relative to its own size (or a thousandth of the whole's)."""
    assert expected and all(len(recorded) == len(expected) for recorded in recorded_by_rank)
    worst = 0.0
    for update, want in enumerate(expected):
        got = ranks.assemble([recorded[update] for recorded in recorded_by_rank], like=want)
        whole = torch.cat([tensor.flatten() for tensor in want.values()]).norm()
        assert whole > 0
        for name, tensor in want.items():
            error = (got[name] - tensor).norm() / max(tensor.norm(), whole / 1000)
            assert error < tolerance, f"update {update}: {name} is off by {error:.2e}"
            worst = max(worst, error.item())
    return worst
