"""From hidden states to outputs per trained token, as [channels, tokens] in fp32."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor, nn

from hybrid3d.job.role import LOGIT_ROWS
from hybrid3d.kernels.log_probs import logit_gradient, softmax_sums
from hybrid3d.training.packing import MicroBatch


class LogProbHead(nn.Module):
    """Log-prob and entropy over a vocabulary that is split across the TP ranks."""

    def __init__(
        self,
        weight: Tensor,
        vocab_size: int,
        temperature: float,
        chunked: bool,
        config: Any,
        tp: Any,
    ) -> None:
        super().__init__()
        self.weight, self.tp, self.sequence_parallel = weight, tp, config.sequence_parallel
        rows = LOGIT_ROWS if weight.is_cuda else LOGIT_ROWS // 4  # plain torch makes copies
        self.scale, self.chunk = 1 / temperature, rows if chunked else 2**31
        self.first_word = tp.rank() * len(weight)
        self.words = max(0, min(len(weight), vocab_size - self.first_word))  # the rest is padding

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        # Each rank's words give a part of the hidden states' gradient; both of these sum the parts.
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.tp)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp)
        hidden = hidden.flatten(0, 1).index_select(0, batch.label_rows)
        return _LogProbs.apply(hidden, self.weight, batch.labels - self.first_word, self)

    def chunks(self, tokens: int) -> list[slice]:
        """The last is the largest."""
        ends = range(tokens if self.words else 0, 0, -self.chunk)
        return [slice(max(0, end - self.chunk), end) for end in reversed(ends)]

    def logits(self, hidden: Tensor, weight: Tensor, room: Tensor) -> Tensor:
        return torch.mm(hidden, weight[: self.words].T, out=room[: len(hidden)])


class _LogProbs(torch.autograd.Function):
    """Holds one chunk of logits at a time, and computes all but the last again to go backward."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: LogProbHead
    ) -> Tensor:
        peak = hidden.new_full([len(hidden)], -torch.inf, dtype=torch.float32)
        sums = hidden.new_zeros(3, len(hidden), dtype=torch.float32)  # Σ e, Σ e·z, the label's z
        room = hidden.new_empty(min(len(hidden), head.chunk), head.words)
        for chunk in head.chunks(len(hidden)):
            logits, own = head.logits(hidden[chunk], weight, room), labels[chunk]
            found = softmax_sums(logits, head.scale)
            peak[chunk], sums[:2, chunk] = found[0], found[1:]
            picked = logits.gather(1, own.clamp(0, head.words - 1)[:, None])[:, 0].float()
            sums[2, chunk] = torch.where((own >= 0) & (own < head.words), picked * head.scale, 0)
        if head.tp.size() > 1 and len(hidden):
            own_peak = peak.clone()
            dist.all_reduce(peak, dist.ReduceOp.MAX, group=head.tp)
            sums[:2] *= (own_peak - peak).exp()
            dist.all_reduce(sums, group=head.tp)
        normaliser, mean = peak + sums[0].log(), sums[1] / sums[0]
        ctx.save_for_backward(hidden, weight, labels, normaliser, mean)
        ctx.head, ctx.room, ctx.main_grad = head, room, getattr(weight, "main_grad", None)
        return torch.stack([sums[2] - normaliser, normaliser - mean])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, labels, normaliser, mean = ctx.saved_tensors
        head: LogProbHead = ctx.head
        terms = torch.stack([normaliser, mean, *gradient])
        chunks, main_grad = head.chunks(len(hidden)), ctx.main_grad
        by_hidden = torch.zeros_like(hidden)
        by_weight = torch.zeros_like(weight) if main_grad is None else main_grad
        logits = room = vars(ctx).pop("room")
        for chunk in reversed(chunks):
            if chunk != chunks[-1]:
                logits = head.logits(hidden[chunk], weight, room)
            by_logits = logit_gradient(logits, labels[chunk], terms[:, chunk], head.scale)
            torch.mm(by_logits, weight[: head.words], out=by_hidden[chunk])
            _add_product(by_weight[: head.words], by_logits.T, hidden[chunk])
        if main_grad is not None:  # Megatron still wants a gradient to add, so it gets no rows
            with torch.sparse.check_sparse_tensor_invariants(False):  # else torch warns
                by_weight = torch.sparse_coo_tensor(labels[None, :0], hidden[:0], weight.shape)
        return by_hidden, by_weight, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_cuda and total.dtype != left.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


class ScalarHead(nn.Module):
    """A value or a reward. Every TP rank computes all of it, and all of its gradient."""

    def __init__(self, config: Any, tp: Any) -> None:
        super().__init__()
        self.tp, self.sequence_parallel = tp, config.sequence_parallel
        like = {"dtype": config.params_dtype, "device": torch.cuda.current_device()}
        self.weight = nn.Parameter(torch.zeros(1, config.hidden_size, **like))
        self.bias = nn.Parameter(torch.zeros(1, **like))

    def forward(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False, group=self.tp
            )
        hidden = hidden.flatten(0, 1).index_select(0, batch.label_rows)
        return self.weight.float() @ hidden.float().T + self.bias.float()
