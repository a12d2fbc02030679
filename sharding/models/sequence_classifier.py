"""Turning a causal language model into a sequence classifier with one output: a critic or a reward model."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from sharding.errors import UserError
from sharding.models.lora import PEFT_PREFIX, has_adapter, is_classifier, unwrap_peft
from sharding.models.saved_adapter import SavedAdapter

_HEAD_KEY = f"{PEFT_PREFIX}score.weight"  # in an adapter's file


@dataclass(frozen=True, kw_only=True)
class ScalarHeadOptions:
    """Asks `Sharder.load_policy` for a model with one output in place of its LM head.

    The model is what `AutoModelForSequenceClassification` loads. A source that is such a model keeps its head.

    Attributes:
        scale: A new head's weights are normal, with this over the square root of their number as their deviation.
        seed: It alone fixes those weights, so they are the same in any layout.
        config: Values for the model's config, which is saved with it. A classifier needs `pad_token_id`.
        copies_source: Whether a model object is left as it is. Otherwise its layers may be trained in place.
    """

    scale: float = 1.0
    seed: int = 0
    config: Mapping[str, Any] = field(default_factory=dict)
    copies_source: bool = False


def describes_classifier(config: Any) -> bool:
    """Whether `config` was saved by a sequence classifier."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def require_language_model(config: Any, name: str) -> None:
    """Refuse the files of a classifier, to which transformers would add an LM head that was never trained."""
    if describes_classifier(config):
        raise UserError(f"{name} is a sequence classifier, such as a reward model. Give a language model here.")


def with_scalar_head(model: Any, options: ScalarHeadOptions) -> Any:
    """A classifier that has the layers of `model`, not copies of them. They share the config too."""
    if not is_classifier(model):
        model = _classifier_around(model, options)
    lm = unwrap_peft(model)
    if not hasattr(lm, "score"):
        raise UserError(f"{type(lm).__name__} cannot give a number for each token. Give a causal language model.")
    if lm.config.num_labels != 1:
        raise UserError(
            f"The classifier has {lm.config.num_labels} outputs. Give one with num_labels=1, or a language model."
        )
    for config in (lm.config, lm.config.get_text_config()):
        config.update(dict(options.config))
    return model


def adapt_to_classifier(adapter: SavedAdapter, classifier: Any) -> None:
    """Make `adapter` load onto `classifier` and train its head, even if it was made for the language model."""
    if any(".lm_head." in key for key in adapter.weights):
        raise UserError(
            f"The adapter {adapter.name} changes the LM head, which a critic or a reward model does not have. "
            "Merge it first, with python -m algos.export --merge."
        )
    adapter.config.task_type = "SEQ_CLS"
    adapter.weights.setdefault(_HEAD_KEY, classifier.score.weight.detach().clone())


def _classifier_around(lm: Any, options: ScalarHeadOptions) -> Any:
    if has_adapter(lm):
        raise UserError(
            "A language model object that has an adapter cannot become a critic or a reward model. "
            "Save the adapter, and give its folder."
        )
    unsupported = UserError(
        f"transformers has no sequence classifier for {type(lm).__name__}, which a critic or a reward model has to "
        "be. Give a model of another architecture."
    )
    if type(lm.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise unsupported
    config = copy.deepcopy(lm.config)
    config.num_labels = 1
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
    if type(classifier.base_model) is not type(lm.base_model) or not hasattr(classifier, "score"):
        raise unsupported

    lm.config.num_labels = 1
    classifier.config = lm.config  # the layers read their attention implementation from this very object
    classifier.name_or_path = lm.name_or_path
    setattr(classifier, classifier.base_model_prefix, lm.base_model)
    for name in ("is_loaded_in_4bit", "is_quantized", "hf_quantizer", "quantization_method"):  # peft reads these
        if hasattr(lm, name):
            setattr(classifier, name, getattr(lm, name))
    classifier.score = nn.Linear(classifier.score.in_features, 1, bias=False, device="meta")
    classifier.score.weight = nn.Parameter(_initial_head(classifier.score.in_features, options).to(lm.device))
    return classifier


def _initial_head(width: int, options: ScalarHeadOptions) -> Tensor:
    generator = torch.Generator().manual_seed(options.seed)
    return torch.randn(1, width, generator=generator, device="cpu") * options.scale / math.sqrt(width)
