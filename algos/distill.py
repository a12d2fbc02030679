"""On-policy distillation (GKD, arXiv 2306.13649)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from algos import Batch, FrozenModel, SamplingAlgorithm, Step, UserError, flag
from sharding import checked_init_kwargs, model_source

if TYPE_CHECKING:
    from torch import Tensor

_LOWEST_LOGP = -1e4  # a logit of -inf would give NaN


@dataclass(kw_only=True)
class Distill(SamplingAlgorithm):
    """Distillation: the student samples, and learns the teacher's distribution at each token of its own samples."""

    headline = ("loss", "reward", "completions/mean_length")
    reads_all_tokens = False

    teacher_model_name_or_path: Any = flag(
        None, "Hub id or folder of the teacher, which needs the student's vocabulary", alias="teacher"
    )
    teacher_model_revision: str | None = flag(None, "The teacher's branch, tag or commit on the Hub")
    teacher_model_init_kwargs: dict[str, Any] | None = flag(None, "As --model_init_kwargs, for the teacher")
    beta: float = flag(
        1.0, "1 is KL(student, teacher), 0 is KL(teacher, student), and between is Jensen-Shannon", minimum=0, maximum=1
    )
    num_generations: int = flag(1, "Samples for each prompt", minimum=1, maximum=2**16)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher_model_name_or_path is None:
            raise UserError("--teacher_model_name_or_path is missing. Give a path or a Hub id.")
        init_kwargs = checked_init_kwargs(self.teacher_model_init_kwargs, "--teacher_model_init_kwargs")
        self.teacher_model_init_kwargs = init_kwargs

    @property
    def needs_reference(self) -> bool:
        return False  # `beta` chooses the divergence here

    @property
    def extra_models(self) -> Sequence[FrozenModel]:
        teacher = model_source(
            self.teacher_model_name_or_path, self.teacher_model_revision, self.teacher_model_init_kwargs, "teacher_"
        )
        return [FrozenModel("teacher", teacher, gives_logits=True)]

    def reduce_logits(self, logits: Tensor, **frozen: Tensor) -> dict[str, Tensor]:
        student = logits.log_softmax(-1).clamp(min=_LOWEST_LOGP)  # [tokens, vocabulary]
        teacher = frozen["teacher"].log_softmax(-1).clamp(min=_LOWEST_LOGP)
        if self.beta == 1:
            return {"divergence": _kl(student, teacher)}
        if self.beta == 0:
            return {"divergence": _kl(teacher, student)}
        mixture = (student + math.log1p(-self.beta)).logaddexp(teacher + math.log(self.beta))
        return {"divergence": self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": batch.token_mean(batch.from_logits["divergence"])}

    def evaluate(self, step: Step) -> dict[str, float]:
        groups = self.sample_held_out(step)
        return step.describe(groups) | step.measure(groups)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p, q) for each token, from log-probs of [tokens, vocabulary]."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


if __name__ == "__main__":
    Distill.main()
