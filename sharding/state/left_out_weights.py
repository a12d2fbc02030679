"""Saving a multimodal model whole, when only its language model was loaded: the rest is copied from its files."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from sharding.models.lora import is_classifier
from sharding.models.multimodal import MultimodalWrapper, source_config
from sharding.state.weight_files import read_weights, weight_files, weight_names

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True)
class LeftOutWeights:
    """What `AutoModelForCausalLM` has left out of a model, such as its vision tower.

    Attributes:
        config: The config of the whole model.
        wrapper: How the whole model names the language model's weights.
        files: The whole model's safetensors files.
    """

    config: Any
    wrapper: MultimodalWrapper
    files: list[Path]

    @classmethod
    def of(cls, lm: Any) -> LeftOutWeights | None:
        """None if `lm` is all of the model that it was loaded from, or if that model's files are not at hand."""
        if is_classifier(lm):  # it is another kind of model than the one in those files
            return None
        config = source_config(lm)
        wrapper = MultimodalWrapper.around(lm, config)
        files = weight_files(lm.name_or_path) if wrapper else []
        if wrapper and files:
            return cls(config, wrapper, files)
        has_lost_its_source = lm.name_or_path and not config and lm.config.base_config_key == "text_config"
        if wrapper or has_lost_its_source:
            log.warning(
                "Only the language model is written. The rest would come from the files of %s, which are not here.",
                lm.name_or_path,
            )
        return None

    def added_to(self, lm_weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The language model's weights under the whole model's names, and then all other weights."""
        stored_names = weight_names(self.files)
        for name, tensor in lm_weights:
            # Where it is possible, a weight gets the name that it had, as transformers reads some only in that form.
            candidates = [candidate for candidate in (name, f"language_model.{name}") if candidate in stored_names]
            if candidates:
                yield candidates[0], tensor
            elif self.wrapper.is_in_language_model(name):
                yield name, tensor
            else:
                yield self.wrapper.rename(name), tensor
        yield from read_weights(self.files, skip=self.wrapper.is_in_language_model)

    def config_around(self, text_config: Any) -> Any:
        """The whole model's config, with the language model's `text_config`."""
        config = copy.deepcopy(self.config)
        config.text_config = text_config
        config.tie_word_embeddings = getattr(text_config, "tie_word_embeddings", False)
        return config
