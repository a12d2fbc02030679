"""The flags that say where the rows come from, and how they become prompts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from algos.data.mixture_entries import parse_entries
from algos.data.named_sets import parse_eval_dataset
from sharding import FlagGroup, UserError, flag


@dataclass(frozen=True, kw_only=True)
class DataOptions(FlagGroup):
    """The data set, its columns and the chat template."""

    dataset_name: Any = flag(None, "File, folder or Hub id of the data set", alias="dataset")
    datasets: Any = flag(None, 'Several data sets to mix, as JSON: [{"path": "a.jsonl", "weight": 2}, ...]')
    mixture_seed: int | None = flag(
        None,
        "Choose, order and hold out the rows of --datasets as `datasets` would with this seed",
        minimum=0,
        maximum=2**63 - 1,
    )
    dataset_config: str | None = flag(None, "The configuration of a Hub data set, or a sub-folder of a local one")
    dataset_train_split: str = flag("train", "The split to train on")
    dataset_test_split: str = flag("test", "The split to evaluate on")
    dataset_encoding: str | None = flag(None, "The encoding of text files; by default it is detected")
    eval_dataset: Any = flag(None, "File, folder or Hub id to evaluate on, or several as NAME=SOURCE ...")
    eval_fraction: float = flag(0.0, "The share of the training rows to hold out for evaluation", minimum=0, below=1)
    test_split_size: float | None = flag(
        None, "The rows to hold out for evaluation: a share of them, or from 1 on a number", above=0, maximum=10**12
    )
    prompt_column: str | None = flag(
        None, "The prompt's column; by default prompt, question, problem, instruction, messages or conversations"
    )
    answer_column: str | None = flag(None, "The column that rewards get as `answer`, or a field in one: `a.b`")
    add_history_and_choices: bool = flag(True, "Make the columns history, choices and options part of the prompt")
    skip_bad_rows: bool = flag(False, "Drop and count malformed or empty rows, which otherwise stop the run")
    max_prompt_length: int | None = flag(None, "Drop and count rows whose prompt has more tokens", minimum=1)
    system_prompt: str | None = flag(None, "A system prompt for rows that have none of their own")
    chat_template: str | None = flag(
        None, "A Jinja template, or its file, in place of the tokenizer's", alias="chat_template_path"
    )
    eos_token: str | None = flag(None, "A token of the vocabulary that becomes the tokenizer's EOS, such as <|im_end|>")
    chat_template_kwargs: dict[str, Any] | None = flag(
        None, 'Variables for the chat template, such as {"enable_thinking": false}'
    )
    prompt_format: Literal["auto", "chat", "plain"] = flag(
        "auto", "Whether a plain-text prompt becomes a user turn; with auto, if the tokenizer has a chat template"
    )
    tool_format: Literal["auto", "template", "text"] = flag(
        "auto", "Whether tools are written by the chat template or as plain text; with auto, as text if it lacks them"
    )
    split_special_tokens: bool = flag(
        False, "Keep text in a row that spells a special token, such as <|im_end|>, as text"
    )
    shuffle_dataset: bool = flag(True, "Take the rows in a new random order in each epoch")
    remove_unused_columns: bool = flag(False, "Has no effect, as every column is kept; for scripts written for TRL")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "datasets", parse_entries(self.datasets))
        eval_dataset = parse_eval_dataset(self.eval_dataset, self.dataset_train_split, self.dataset_test_split)
        object.__setattr__(self, "eval_dataset", eval_dataset)
        if self.dataset_name is None and not self.datasets:
            raise UserError("--dataset_name is missing. Give a path or a Hub id.")
        is_given = {
            "--eval_dataset": self.eval_dataset is not None,
            "--eval_fraction": self.eval_fraction,
            "--test_split_size": self.test_split_size,
        }
        given = [name for name in is_given if is_given[name]]
        if len(given) > 1:
            raise UserError(f"{given[0]} and {given[1]} both say what to evaluate on. Drop one.")
        if self.test_split_size and self.test_split_size > 1 and not self.test_split_size.is_integer():
            raise UserError(f"--test_split_size must be below 1 or a whole number, not {self.test_split_size}.")
