"""Tokenizing a prompt with its answers, and cutting them to `--max_length`."""

from __future__ import annotations

from collections.abc import Sequence

from rollout import Completion, DropRow, Encoder, Group, Row


def encode_pair(
    row: Row, encoder: Encoder, chosen_column: str, rejected_column: str, max_length: int | None, keep_end: bool = False
) -> Group:
    """A group whose completions are the chosen and the rejected answer. Raises `DropRow` if they do not differ.

    Args:
        row: A row with a prompt and two answers, or with two conversations that start alike.
        encoder: It applies the chat template and the tokenizer.
        chosen_column: The better answer's column.
        rejected_column: The worse answer's column.
        max_length: Each answer is cut so that it has at most this many tokens with the prompt. None is no limit.
        keep_end: Cut the start of the prompt instead. Both answers keep the same part of it.
    """
    prompt, texts = row.prompt_and_answers(chosen_column, rejected_column)
    prompt_ids, (chosen, rejected) = encoder.completions(prompt, texts)
    if chosen.ids == rejected.ids:
        raise DropRow("chosen and rejected are identical")
    if keep_end and max_length:
        room_for_prompt = max_length - max(len(chosen.ids), len(rejected.ids))
        if room_for_prompt < 1 or not (chosen.finished and rejected.finished):
            raise DropRow(f"an answer alone fills --max_length {max_length}")
        if len(prompt_ids) > room_for_prompt:
            row.notes.add("lose the start of their prompt to --max_length")
        whole_prompt = hash(tuple(prompt_ids))
        return Group(prompt_ids[-room_for_prompt:], [chosen, rejected], prompt=prompt, prompt_hash=whole_prompt)
    room = room_for_answer(prompt_ids, max_length)
    if chosen.ids[:room] == rejected.ids[:room]:
        raise DropRow(f"chosen and rejected are identical within --max_length {max_length}")
    return Group(prompt_ids, [cut_answer(chosen, room), cut_answer(rejected, room)], prompt=prompt)


def room_for_answer(prompt_ids: Sequence[int], max_length: int | None) -> int | None:
    """The tokens that `max_length` leaves after `prompt_ids`, or None for no limit. Raises `DropRow` if it leaves 0."""
    if max_length is None:
        return None
    if len(prompt_ids) >= max_length:
        raise DropRow(f"the prompt alone fills --max_length {max_length}")
    return max_length - len(prompt_ids)


def cut_answer(answer: Completion, length: int | None) -> Completion:
    """The first `length` tokens of `answer`, marked as unfinished if there were more. None is no limit."""
    if length is None or len(answer.ids) <= length:
        return answer
    return Completion(answer.ids[:length], answer.mask[:length], finished=False)
