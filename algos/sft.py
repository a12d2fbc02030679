"""Supervised fine-tuning, and its variant DFT (arXiv 2508.05629)."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from algos import Algorithm, Batch, Step, UserError, flag
from rollout import Completion, Demonstration, DropRow, Encoder, Group, Row, completions_of, share_trained_prefixes

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class SFT(Algorithm):
    """Supervised fine-tuning, on rows with `messages`, with a prompt and a `completion`, or with a `text`."""

    flag_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 2e-5}

    assistant_only_loss: bool = flag(False, "Train only on the assistant's turns")
    completion_only_loss: bool | None = flag(
        None, "Train only on the completion; by default in the rows that have a prompt and a completion"
    )
    loss_type: Literal["nll", "dft"] = flag(
        "nll", "With dft, a token's loss is weighted by its probability", synonyms={"chunked_nll": "nll"}
    )
    max_length: int | None = flag(1024, "Rows are cut to this many tokens; `none` is off", minimum=2, maximum=10**8)
    truncation_mode: Literal["keep_start", "keep_end"] = flag("keep_start", "Which end of a longer row is kept")
    completion_column: str | None = flag(
        None, "The completion's column; by default completion, response, output, solution or answer"
    )
    dataset_text_field: str = flag("text", "The column of a whole text or conversation")
    log_token_accuracy: bool = flag(False, "Log mean_token_accuracy, which takes a slower LM head")
    packing: bool = flag(False, "Has no effect, as rows are always packed; for scripts written for TRL")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.packing:
            warnings.warn(
                "--packing has no effect: rows are always packed, and a step's size counts rows, not packs. "
                "For as many tokens in a step as TRL has, raise --prompts_per_step.",
                stacklevel=3,
            )

    @property
    def needs_logits(self) -> bool:
        return self.log_token_accuracy

    def encode(self, row: Row, encoder: Encoder) -> Group:
        example = Demonstration.read(row, self.completion_column, self.dataset_text_field)
        completion_only = self._trains_only_on_completion(example, row.where)
        if self.assistant_only_loss and not completion_only:
            example = example.from_first_answer()
        prompt_ids, answer = example.encode(encoder)

        ids = prompt_ids + answer.ids
        mask = [not (completion_only or self.assistant_only_loss)] * len(prompt_ids)
        mask += answer.mask if self.assistant_only_loss else [True] * len(answer.ids)
        question = ids if example.form == "text" else prompt_ids
        if self.builtin_flags.truncation_mode == "keep_end" and self.max_length and len(ids) > self.max_length:
            if not answer.finished:
                raise DropRow("the text is so far beyond the model's context that its end is not read")
            row.notes.add("lose their start to --max_length")
            ids, mask = ids[-self.max_length :], mask[-self.max_length :]
        trained = [index for index, is_trained in enumerate(mask[: self.max_length]) if is_trained and index > 0]
        if not trained:
            raise DropRow(f"nothing to train on is within --max_length {self.max_length}")
        # What comes before the first trained token is the prompt, which rows can share and the LM head skips.
        span = slice(trained[0], trained[-1] + 1)
        completion = Completion(ids[span], mask[span], finished=answer.finished and span.stop == len(ids))
        completion.token_data["count"] = [float(is_trained) for is_trained in completion.mask]
        return Group(ids[: span.start], [completion], prompt=example.prompt, prompt_hash=hash(tuple(question)))

    def _trains_only_on_completion(self, example: Demonstration, where: str) -> bool:
        if example.form == "completion":
            return self.completion_only_loss is not False
        if example.form == "text" and (self.assistant_only_loss or self.completion_only_loss):
            name = "--assistant_only_loss" if self.assistant_only_loss else "--completion_only_loss"
            raise UserError(
                f"{where} is one text, in which {name} finds no answer. Drop it, or give --completion_column."
            )
        if self.completion_only_loss and not self.assistant_only_loss:
            raise UserError(f"{where} is a conversation, with no completion. Use --assistant_only_loss instead.")
        return False

    def collect(self, step: Step) -> list[Group]:
        # A subclass's own loss would not know that a shared token counts for several rows.
        return share_trained_prefixes(step.rows) if type(self).loss is SFT.loss else step.rows

    def normalizers(self, groups: Sequence[Group]) -> dict[str, float]:
        tokens = sum(sum(completion.token_data["count"]) for completion in completions_of(groups))
        return super().normalizers(groups) | {"tokens": tokens}

    def reduce_logits(self, logits: Tensor, **frozen: Tensor) -> dict[str, Tensor]:
        return {"likeliest": logits.argmax(-1).float()}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        token_loss = -batch.logps  # [completions, tokens]
        if self.loss_type == "dft":
            token_loss = token_loss * batch.logps.exp().detach()
        per_token = {"loss": token_loss, "entropy": batch.entropy}
        if self.log_token_accuracy:
            per_token["mean_token_accuracy"] = batch.from_logits["likeliest"] == batch.ids
        counts = batch.stored("count")  # above 1 where a token stands for the same one in other rows
        return {name: batch.token_mean(counts * values) for name, values in per_token.items()}


if __name__ == "__main__":
    SFT.main()
