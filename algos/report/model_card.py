"""The model card: README.md beside the final model."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from algos.base.callback import Callback
from algos.outputs.atomic_writes import replace_own_file
from algos.report.log_reader import RunLog
from algos.report.summary import Summary

log = logging.getLogger("policy_zoo")

CARD_MARK = "<!-- Written by policy-zoo. Remove this line to keep a later run from replacing the card. -->"
_SHOWN_SETTINGS = (  # those of them that are set
    *("prompts_per_step", "completions_per_step", "generation_batch_size"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "optim", "seed"),
)
_CLASSIFIER_USAGE = """
## Usage

It gives a prompt with its answer one score, and a better answer a higher one. To train with it, give its id or folder
to policy-zoo as `--reward_funcs`. In Python, with that id or folder as `name`:

    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "4"}]
    score = model(**tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")).logits.item()

If it was trained on plain text, tokenize the prompt, the answer and the end token as one text."""


class ModelCard(Callback):
    """Writes the card, unless the user has their own README.md there. It shows the `algorithm_flags`."""

    def __init__(self, algorithm_flags: Sequence[str]) -> None:
        self._algorithm_flags = algorithm_flags

    def on_end(self, output_dir: Path) -> None:
        run = RunLog.open(output_dir)
        if not run.trains:
            return
        is_adapter = (output_dir / "adapter_config.json").exists()
        text = self._text(run, is_adapter)
        try:
            replace_own_file(output_dir / "README.md", text, CARD_MARK)
        except OSError as error:
            log.warning("No model card was written: %s.", error)

    def _text(self, run: RunLog, is_adapter: bool) -> str:
        config = run.config
        algorithm = config["algorithm"]
        base_model = _hub_id(config["model_name_or_path"])
        dataset = _hub_id(config["dataset_name"])
        is_classifier = _is_classifier(run.folder)
        header = ModelCardData(
            base_model=base_model,
            datasets=[dataset] if dataset else None,
            library_name="peft" if is_adapter else "transformers",
            pipeline_tag="text-classification" if is_classifier else "text-generation",
            tags=["policy-zoo", algorithm.lower()],
        )
        subject = "An adapter" if is_adapter else "A model"
        if is_classifier:
            subject = "A reward model"
        trained_from = f"`{base_model}`" if base_model else "a local model"
        trained_on = f"`{dataset}`" if dataset else "local data"
        steps = run.best["step"] if run.best else len(run.steps)
        names = [*self._algorithm_flags, *(name for name in _SHOWN_SETTINGS if config.get(name) is not None)]
        shown = [name for name in names if "/" not in str(config[name])]  # no paths
        lines = [
            f"---\n{header.to_yaml()}\n---\n{CARD_MARK}\n",
            f"# {subject} trained with `{algorithm}`\n",
            f"policy-zoo trained it from {trained_from} on {trained_on}, for {steps} steps.\n",
            *_results(Summary.of(run)),
            *([_CLASSIFIER_USAGE] if is_classifier else []),
            "\n## Settings\n",
            *(f"    {name}: {json.dumps(config[name])}" for name in shown),  # a code block, so no value is Markdown
        ]
        return "\n".join(lines) + "\n"


def _results(summary: Summary) -> Iterator[str]:
    for finding in summary.findings:
        yield f"> **{finding.title}:** {_as_text(finding.text)}\n"
    for comparison in summary.comparisons:
        header, *lines = (f"| {' | '.join(map(_as_text, line))} |" for line in comparison.table)
        yield f"{_as_text(comparison.title)}:\n"
        yield from [header, "|" + "---|" * len(comparison.table[0]), *lines, ""]
        yield from (f"{_as_text(note)}\n" for note in comparison.notes)
    yield from (f"- {_as_text(str(measurement))}" for measurement in summary.measurements)


def _as_text(text: str) -> str:
    """`text` as Markdown that shows just that, whatever a reward or a set is called."""
    markup = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"  # `_` within a word is none
    return re.sub(markup, r"\\\g<0>", " ".join(text.split()))


def _is_classifier(folder: Path) -> bool:
    try:
        architectures = json.loads((folder / "config.json").read_bytes()).get("architectures") or []
    except (OSError, ValueError):  # an adapter has no such file
        return False
    return any(name.endswith("ForSequenceClassification") for name in architectures)


def _hub_id(name: Any) -> str | None:
    """`name` if it is an id on the Hub. A local path would mean nothing to a reader, and is not for one to see."""
    is_id = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not Path(name).exists()
    return name if is_id else None
