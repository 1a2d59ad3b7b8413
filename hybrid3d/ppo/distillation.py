"""On-policy distillation's loss, as a pure function that gives one term per token."""

from torch import Tensor

from hybrid3d import LossInput
from hybrid3d.config.schema import DistillationLoss
from hybrid3d.ppo.kl import kl_estimate


def divergence(x: LossInput, config: DistillationLoss) -> tuple[Tensor, dict[str, Tensor]]:
    """Return each token's estimate of the KL between student and teacher, and values to log.

    The student's `other_log_probs` are those of the teacher's top k.
    """
    logged = {}
    if config.loss_mode == "forward_kl_topk":
        student = x.other_log_probs
        teacher = x.teacher_top_log_probs
        logged = {
            "student_mass": student.exp().sum(dim=1),
            "teacher_mass": teacher.exp().sum(dim=1),
        }
        if (floor := config.log_prob_min_clamp) is not None:
            student = student.clamp(min=floor)
            teacher = teacher.clamp(min=floor)
        values = (teacher.exp() * (teacher - student)).sum(dim=1).clamp(min=0)
    else:
        values = kl_estimate(x.log_probs, x.teacher_log_probs, config.loss_mode)
    if bound := config.loss_max_clamp:
        values = values.clamp(-bound, bound)
    return values, logged | {"abs_loss": values.abs()}
