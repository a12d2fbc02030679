"""Models that also take images: their processor's files, and the wrapper around their language model.

For some, such as Qwen3.5, `AutoModelForCausalLM` loads the language model alone. The class that their files name, which
TRL and vLLM load, is a `...ForConditionalGeneration` wrapper in which the same modules have other names.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from sharding.models.model_files import find_file, read_config

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


@dataclass(frozen=True)
class MultimodalWrapper:
    """The wrapper that `AutoModelForCausalLM` leaves out.

    Attributes:
        outline: The wrapper, on the meta device.
        decoder: The path of the module that holds the embeddings and the layers: in the language model, and in the
            wrapper.
        head: The same two paths of the LM head.
    """

    outline: Any
    decoder: tuple[str, str]
    head: tuple[str, str]

    @classmethod
    def of(cls, config: Any) -> MultimodalWrapper | None:
        """The wrapper of a model with this `config`, or None if `AutoModelForCausalLM` loads all of that model."""
        wrapper_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
        lm_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if wrapper_class is None or lm_class in (None, wrapper_class):
            return None
        with torch.device("meta"):
            lm = AutoModelForCausalLM.from_config(copy.deepcopy(config))
            wrapper = AutoModelForImageTextToText.from_config(copy.deepcopy(config))
        return cls(wrapper, (_decoder_path(lm), _decoder_path(wrapper)), (_head_path(lm), _head_path(wrapper)))

    @classmethod
    def around(cls, lm: Any, source_config: Any) -> MultimodalWrapper | None:
        """The wrapper that was left out when `lm` was loaded from files with this `source_config`, if any."""
        if source_config is None or type(source_config) is type(lm.config):
            return None
        return cls.of(source_config)

    def rename(self, name: str) -> str:
        """The name in the wrapper of the language model's module or weight `name`."""
        for in_lm, in_wrapper in (self.decoder, self.head):
            if f"{name}.".startswith(f"{in_lm}."):
                return in_wrapper + name.removeprefix(in_lm)
        return name

    def is_in_language_model(self, name: str) -> bool:
        """Whether the wrapper's weight `name` is the language model's. Files may have `model.` in another place."""
        parts = name.split(".")
        own_parts = {part for _, path in (self.decoder, self.head) for part in path.split(".")} - {"model"}
        return parts[0] in own_parts or (parts[0] == "model" and parts[1] in own_parts)


def module_path(model: Any, module: Any) -> str:
    """The name of `module` in `model`."""
    return next(name for name, candidate in model.named_modules() if candidate is module)


def source_config(lm: Any) -> Any:
    """The config in the files that `lm` was loaded from, or None if there are none. The Hub is not asked."""
    if not lm.name_or_path:
        return None
    try:
        return read_config(lm.name_or_path, download=False)
    except (OSError, ValueError):
        return None


def read_processor_files(names: list[str], download: bool) -> dict[str, bytes]:
    """The processor's files in the first of the folders or Hub repositories `names` that has any.

    They are copied, and not loaded, as loading them needs libraries for images. Without `download`, only the Hub's
    local cache is searched.
    """
    for name in names:
        files = {}
        for file_name in PROCESSOR_FILES:
            path = find_file(name, file_name, download)
            if path:
                files[file_name] = path.read_bytes()
        if files:
            return files
    return {}


def _decoder_path(model: Any) -> str:
    return module_path(model, model.get_input_embeddings()).rpartition(".")[0]


def _head_path(model: Any) -> str:
    return module_path(model, model.get_output_embeddings())
