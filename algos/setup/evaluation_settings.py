"""What the shared flags mean to a run that only evaluates: which rows it reads, and which flags it has no use for."""

from __future__ import annotations

import warnings
from dataclasses import replace
from pathlib import Path

from algos.config.settings import Settings
from algos.config.training_only import training_flags
from algos.data.named_sets import NamedSets, parse_eval_dataset
from algos.data.options import DataOptions
from algos.data.sources import DatasetReader, NoSuchSplit
from algos.outputs.jsonl_logs import PROGRESS
from sharding import UserError


def without_training_flags(settings: Settings, warns: bool) -> Settings:
    """`settings` with those flags at their defaults. Any that were given are refused, or with `warns` named."""
    if settings.report.push_to_hub:
        raise UserError("An evaluation makes no model for --push_to_hub to send. Drop that flag.")
    if settings.lora.adapter(load_in_4bit=False):
        raise UserError(
            "--use_peft and the --lora flags add an adapter to train. To evaluate an adapter, drop them, and give its "
            "folder as --model."
        )
    values = settings.flag_values()
    by_group = training_flags()
    given = [name for flags in by_group.values() for name, default in flags.items() if values[name] != default]
    if given and warns:
        listed = ", ".join(f"--{name}" for name in given)
        warnings.warn(f"An evaluation trains nothing and reads every row once, so it ignores {listed}.", stacklevel=4)
    reset = {name: replace(getattr(settings, name), **flags) for name, flags in by_group.items() if flags}
    return replace(settings, **reset)


def folder_to_resume(settings: Settings) -> str | None:
    """The evaluation's folder, if `--resume_from_checkpoint` gives it as a path."""
    asked = settings.checkpoints.resume_from_checkpoint
    if not isinstance(asked, str):
        return None
    folder = Path(asked).expanduser()
    output_dir = settings.output.output_dir
    is_elsewhere = output_dir is not None and Path(output_dir).expanduser().resolve() != folder.resolve()
    if is_elsewhere or not (folder / PROGRESS).is_file():
        raise UserError(
            "--resume_from_checkpoint goes on with an interrupted evaluation, in that evaluation's --output_dir. "
            f"If {asked} is a checkpoint to evaluate, give it as --model."
        )
    return asked


def with_named_sets(options: DataOptions) -> DataOptions:
    """An `--eval_dataset` that stands alone arrives as `--dataset`, which may thus name several sets."""
    source = options.dataset_name
    if type(source) not in (str, list, dict):  # a DatasetDict holds splits
        return options
    return replace(
        options, dataset_name=parse_eval_dataset(source, options.dataset_train_split, options.dataset_test_split)
    )


def choose_rows(options: DataOptions) -> tuple[DataOptions, str]:
    """Options whose training split is the rows to evaluate on, or holds them out, and those rows in words."""
    if options.eval_fraction or options.test_split_size:
        size_flag = "--eval_fraction" if options.eval_fraction else "--test_split_size"
        seed_flag = "--seed" if options.eval_fraction or options.mixture_seed is None else "--mixture_seed"
        return options, f"the training rows that {size_flag} holds out with this {seed_flag}"
    if options.datasets and options.eval_dataset is None:
        tested = [entry for entry in options.datasets if entry.test_split]
        if tested:
            whole = [replace(entry, split=entry.test_split, head=None, weight=None, fraction=None) for entry in tested]
            return replace(options, datasets=whole, mixture_seed=None), "the test splits of the mixture"
        return options, "the mixture in --datasets, where an entry without a `split` gives its train split"
    source = options.dataset_name if options.eval_dataset is None else options.eval_dataset
    if isinstance(source, NamedSets):
        return replace(options, eval_dataset=source), f"the sets {', '.join(source)}"
    name = "--dataset" if options.eval_dataset is None else "--eval_dataset"
    split = options.dataset_test_split
    if options.dataset_train_split != DataOptions.dataset_train_split and split == DataOptions.dataset_test_split:
        raise UserError(
            "An evaluation reads the split that --dataset_test_split names, and not --dataset_train_split. "
            f"Give --dataset_test_split {options.dataset_train_split}."
        )

    def has_rows(unsplit_ok: bool) -> bool:
        try:
            DatasetReader(split, options.dataset_config, options.dataset_encoding, unsplit_ok=unsplit_ok).read(source)
        except NoSuchSplit:
            return False
        return True

    chosen = replace(options, dataset_name=source, datasets=None, eval_dataset=None)
    if has_rows(unsplit_ok=False):
        return replace(chosen, dataset_train_split=split), f"the {split} split of {name}"
    if split == DataOptions.dataset_test_split and has_rows(unsplit_ok=True):
        return chosen, f"all of {name}, which has no splits"
    raise UserError(
        f"{name} has no {split!r} split to evaluate on. Name one that it has, as in --dataset_test_split validation."
    )
