"""Output heads, which give each trained token's log-prob and entropy, or its value, in fp32."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor, nn

from hybrid3d.job.role import Role
from hybrid3d.kernels.log_probs import logit_gradient, softmax_sums
from hybrid3d.training.layers.weight_gradients import add_product
from hybrid3d.training.packing import MicroBatch


class LogProbHead(nn.Module):
    """Computes log-probs and entropy over a vocabulary that is split across the TP ranks.

    Its output has a column for each trained token. The rows are the token's log-prob, the entropy,
    and the log-probs of the micro-batch's `other_labels`. A role with a `top_k` takes its
    likeliest tokens as those, and adds their ids as further rows. With `sum_pi_squared`, a pass
    without gradients ends with a row of the sums of all squared probabilities.
    """

    def __init__(self, weight: Tensor, role: Role, config: Any, tp: Any) -> None:
        super().__init__()
        self.weight, self.tp, self.sequence_parallel = weight, tp, config.sequence_parallel
        self.scale = 1 / role.temperature
        self.chunk = role.logit_rows // (1 if weight.is_cuda else 4)  # Plain torch makes copies.
        self.top_k, vocab_size = role.top_k, role.model.vocab_size
        self.vocab_start = tp.rank() * len(weight)
        self.sum_pi_squared = role.sum_pi_squared
        # Any rows of the weight beyond this many are padding.
        self.local_vocab_size = max(0, min(len(weight), vocab_size - self.vocab_start))

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        # Each rank computes part of the hidden states' gradient. Both branches sum those parts.
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.tp)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp)
        hidden = hidden.flatten(0, 1).index_select(0, batch.label_rows)
        others = self._likeliest(hidden) if self.top_k.k else batch.other_labels
        labels = batch.labels[:, None]
        labels = labels if others is None else torch.cat([labels, others], dim=1)
        outputs = _LogProbs.apply(hidden, self.weight, labels - self.vocab_start, self)
        if self.sum_pi_squared and not torch.is_grad_enabled():
            return torch.cat([outputs, self._sum_pi_squared(hidden)[None]])
        return torch.cat([outputs, labels[:, 1:].T.float()]) if self.top_k.k else outputs

    def _likeliest(self, hidden: Tensor) -> Tensor:
        """Return the ids of each position's top k, over all TP ranks, as [tokens, k]."""
        count, tp = self.top_k.k, self.tp.size()
        allowed = max(0, min(self.local_vocab_size, self.top_k.vocab_size - self.vocab_start))
        best = hidden.new_full((2, len(hidden), count), -torch.inf, dtype=torch.float32)
        for chunk in self.chunks(len(hidden)):
            values, ids = (hidden[chunk] @ self.weight[:allowed].T).topk(min(count, allowed))
            best[:, chunk, :allowed] = torch.stack([values.float(), ids.float() + self.vocab_start])
        if tp > 1 and len(hidden):
            dist.all_gather(shares := [torch.empty_like(best) for _ in range(tp)], best, self.tp)
            best = torch.cat(shares, dim=2)
        return best[1].gather(1, best[0].topk(count).indices).long()

    def _sum_pi_squared(self, hidden: Tensor) -> Tensor:
        """Return each position's sum of squared probabilities, from the logsumexp of z and 2z."""
        lse = hidden.new_full((1, 2, len(hidden)), -torch.inf, dtype=torch.float32)
        buffer = hidden.new_empty(min(len(hidden), self.chunk), self.local_vocab_size)
        for chunk in self.chunks(len(hidden)):
            logits = self.logits(hidden[chunk], self.weight, buffer)
            for power in 1, 2:
                z_max, total, _ = softmax_sums(logits, power * self.scale)
                lse[0, power - 1, chunk] = z_max + total.log()
        if self.tp.size() > 1 and len(hidden):
            dist.all_gather(
                shares := [torch.empty_like(lse) for _ in range(self.tp.size())], lse, self.tp
            )
            lse = torch.cat(shares)
        plain, doubled = lse.logsumexp(dim=0)
        return (doubled - 2 * plain).exp()

    def is_local(self, ids: Tensor) -> Tensor:
        return (ids >= 0) & (ids < self.local_vocab_size)

    def chunks(self, tokens: int) -> list[slice]:
        """Split the tokens into chunks whose logits are computed together. The last is largest."""
        ends = range(tokens if self.local_vocab_size else 0, 0, -self.chunk)
        return [slice(max(0, end - self.chunk), end) for end in reversed(ends)]

    def logits(self, hidden: Tensor, weight: Tensor, buffer: Tensor) -> Tensor:
        return torch.mm(hidden, weight[: self.local_vocab_size].T, out=buffer[: len(hidden)])


class _LogProbs(torch.autograd.Function):
    """Computes the entropy and the log-probs of [tokens, labels], a chunk of logits at a time.

    The backward pass recomputes the logits of all but the last chunk.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: LogProbHead
    ) -> Tensor:
        z_max = hidden.new_full([len(hidden)], -torch.inf, dtype=torch.float32)
        # With z the scaled logits and e = exp(z − max z), the rows are Σ e, Σ e·z, each label's z.
        sums = hidden.new_zeros(2 + labels.shape[1], len(hidden), dtype=torch.float32)
        buffer = hidden.new_empty(min(len(hidden), head.chunk), head.local_vocab_size)
        for chunk in head.chunks(len(hidden)):
            logits, ids = head.logits(hidden[chunk], weight, buffer), labels[chunk]
            found = softmax_sums(logits, head.scale)
            z_max[chunk], sums[:2, chunk] = found[0], found[1:]
            picked = logits.gather(1, ids.clamp(0, head.local_vocab_size - 1)).float()
            sums[2:, chunk] = torch.where(head.is_local(ids), picked * head.scale, 0).T
        if head.tp.size() > 1 and len(hidden):
            local_max = z_max.clone()
            dist.all_reduce(z_max, dist.ReduceOp.MAX, group=head.tp)
            sums[:2] *= (local_max - z_max).exp()
            dist.all_reduce(sums, group=head.tp)
        lse, mean = z_max + sums[0].log(), sums[1] / sums[0]
        ctx.save_for_backward(hidden, weight, labels, lse, mean)
        ctx.head, ctx.buffer, ctx.main_grad = head, buffer, getattr(weight, "main_grad", None)
        return torch.stack([sums[2] - lse, lse - mean, *(sums[3:] - lse)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, labels, lse, mean = ctx.saved_tensors
        head: LogProbHead = ctx.head
        of_labels = torch.cat([gradient[:1], gradient[2:]])
        terms = torch.stack([lse, mean, of_labels.sum(dim=0), gradient[1]])
        # The kernel adds the term of a single label. Those of several are added after it.
        several = labels.shape[1] > 1
        single = torch.full_like(labels[:, 0], -1) if several else labels[:, 0]
        chunks, main_grad = head.chunks(len(hidden)), ctx.main_grad
        dhidden = torch.zeros_like(hidden)
        dweight = main_grad
        if dweight is None and ctx.needs_input_grad[1]:
            dweight = torch.zeros_like(weight)
        logits = buffer = vars(ctx).pop("buffer")
        for chunk in reversed(chunks):
            if chunk != chunks[-1]:
                logits = head.logits(hidden[chunk], weight, buffer)
            dlogits = logit_gradient(logits, single[chunk], terms[:, chunk], head.scale)
            if several:
                own = of_labels[:, chunk].T * head.is_local(labels[chunk]) * head.scale
                ids = labels[chunk].clamp(0, head.local_vocab_size - 1)
                dlogits.scatter_add_(1, ids, own.to(dlogits.dtype))
            torch.mm(dlogits, weight[: head.local_vocab_size], out=dhidden[chunk])
            if dweight is not None:
                add_product(dweight[: head.local_vocab_size], dlogits.T, hidden[chunk])
        if main_grad is not None:  # Megatron still expects a gradient, so it gets an empty one.
            with torch.sparse.check_sparse_tensor_invariants(False):  # This avoids a warning.
                dweight = torch.sparse_coo_tensor(single[None, :0], hidden[:0], weight.shape)
        return dhidden, dweight, None, None


class ScalarHead(nn.Module):
    """Computes one value per token. Its weights and gradients are replicated over TP."""

    def __init__(self, config: Any, tp: Any, bias: bool) -> None:
        super().__init__()
        self.tp = tp
        self.sequence_parallel = config.sequence_parallel
        like = {"dtype": config.params_dtype, "device": torch.cuda.current_device()}
        self.weight = nn.Parameter(torch.zeros(1, config.hidden_size, **like))
        self.bias = nn.Parameter(torch.zeros(1, **like)) if bias else None

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False, group=self.tp
            )
        hidden = hidden.flatten(0, 1).index_select(0, batch.label_rows)
        values = self.weight.float() @ hidden.float().T
        return values if self.bias is None else values + self.bias.float()
