"""A recipe's data: its mixture, and its evaluation once a file has taken the place of its data set."""

from __future__ import annotations

import os

from algos.config.translation import Translation, as_number, is_spelled, is_unset
from algos.data.recipe_mixtures import MIXTURE_KEYS, translate_mixture
from algos.trainer.options import TRL_BATCH_SIZE_FLAGS

_HELD_OUT_FLAGS = ("eval_dataset", "eval_fraction", "test_split_size")


def translate_data(translation: Translation) -> None:
    """Turn a mixture into `--datasets`, and keep a recipe from asking one file for the rows of a test split."""
    _mixture(translation)
    if _trains_on_one_file(translation):
        _test_split_size_of_replaced_data(translation)
        _evaluation_without_rows(translation)


def _mixture(translation: Translation) -> None:
    keys = [key for key in MIXTURE_KEYS if key in translation.values]
    if not keys:
        return
    layer_of = translation.layer_of
    mixtures_layer = min(layer_of[key] for key in keys)
    is_overridden = max(layer_of.get("dataset_name", -1), layer_of.get("datasets", -1)) > mixtures_layer
    values, notes = translate_mixture(translation.values, dataset_overrides=is_overridden)
    if is_spelled(translation.values.get("test_split_size"), "0"):  # which wins over the mixture's, as other sizes do
        del values["test_split_size"]
    translation.values = values
    translation.notes += notes


def _trains_on_one_file(translation: Translation) -> bool:
    source = translation.values.get("dataset_name")
    is_file = isinstance(source, str | os.PathLike) and os.path.isfile(os.path.expanduser(source))
    return is_file and translation.schema.algorithm.trains


def _test_split_size_of_replaced_data(translation: Translation) -> None:
    """A share of the rows suits any data. A count, such as 2000, may be more than the file has."""
    size = translation.values.get("test_split_size")
    is_the_mixtures = size is not None and "test_split_size" not in translation.layer_of
    if is_the_mixtures and as_number("test_split_size", size, 0, 10**12) >= 1:
        del translation.values["test_split_size"]
        translation.ignore(f"test_split_size {size}", "it counts rows of the mixture, which is replaced")


def _evaluation_without_rows(translation: Translation) -> None:
    """Whoever asks for an evaluation along with the file gets an error later. A recipe could not know of the file."""
    values = translation.values
    given = {name for name, value in values.items() if not (is_unset(value) or is_spelled(value, "0"))}
    strategy = str(values.get("eval_strategy")).lower()
    asking = given & {"eval_steps"} | ({"eval_strategy"} if strategy in ("steps", "epoch") else set())
    if not asking or strategy in ("no", "false") or given & set(_HELD_OUT_FLAGS):
        return
    layer_of = translation.layer_of
    is_the_recipes = all(layer_of[name] < layer_of["dataset_name"] for name in asking)
    is_off_in_trl = asking == {"eval_steps"} and bool(given & TRL_BATCH_SIZE_FLAGS)  # which needs eval_strategy too
    if is_the_recipes or is_off_in_trl:
        values["eval_strategy"] = "no"
        translation.notes.append(
            "Nothing is evaluated, as the data has no test split. Give --eval_dataset or --eval_fraction."
        )
