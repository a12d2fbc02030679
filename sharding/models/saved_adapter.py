"""An adapter's folder or Hub repository: what it needs of its base, and loading all of it onto that base."""

from __future__ import annotations

import copy
import logging
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from sharding.errors import UserError, first_line
from sharding.models.lora import PEFT_PREFIX, base_model_name, is_adapter_weight
from sharding.models.model_files import build_on_meta, find_file
from sharding.models.multimodal import MultimodalWrapper, module_path
from sharding.source_arguments import download_arguments, loading_arguments

log = logging.getLogger("policy_zoo")

_MAX_NAMED_KEYS = 3
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class SavedAdapter:
    """The adapter in the folder or Hub repository `name`, whose peft config is `config`."""

    def __init__(self, name: str, config: Any) -> None:
        self.name = name
        self.config = config

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The tensors in its file, by their keys there."""
        from peft import load_peft_weights

        folder = Path(self.name)
        if folder.is_dir() and not any((folder / name).exists() for name in _WEIGHT_FILES):  # peft would try the Hub
            raise FileNotFoundError(f"it has no {_WEIGHT_FILES[0]}.")
        try:
            return load_peft_weights(self.name, device="cpu", **download_arguments(self.name))
        except (RuntimeError, EOFError, UnpicklingError) as error:  # as torch reports a damaged .bin file
            raise ValueError(f"its weights are damaged: {first_line(error)}") from error

    def needs_wrapper(self, base_config: Any) -> bool:
        """Whether its keys are those of a multimodal wrapper, which `AutoModelForCausalLM` would leave out."""
        wrapper = MultimodalWrapper.of(base_config)
        if wrapper is None:
            return False
        _, decoder = wrapper.decoder
        return any(key.removeprefix(PEFT_PREFIX).startswith(f"{decoder}.") for key in self.weights)

    def resized_vocabulary(self, base_config: Any) -> int | None:
        """The size to which its base's vocabulary was changed for it, or None if it was not.

        Embeddings in its file decide, as they may be padded. Otherwise its tokenizer does, as in peft's auto classes.
        """
        kind = AutoModelForCausalLM if type(base_config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel
        base = build_on_meta(base_model_name(self.name), base_config, kind)
        embeddings = base.get_input_embeddings()
        base_size = len(embeddings.weight)
        embeddings_name = module_path(base, embeddings).rpartition(".")[2]
        for key, tensor in self.weights.items():
            if re.search(rf"\.{embeddings_name}\.(?!.*lora_)(.*\.)?weight$", key):
                return None if len(tensor) == base_size else len(tensor)

        tokenizer_size = _tokenizer_size(self.name)
        if tokenizer_size <= base_size:
            return None
        # Some bases have a tokenizer with more tokens than they have embeddings.
        return tokenizer_size if tokenizer_size > _tokenizer_size(base_model_name(self.name)) else None

    def load_onto(self, base: Any, base_config: Any) -> tuple[Any, list[str]]:
        """Add the adapter to `base` in place. Every key in its file has to match, and every weight has to be there.

        Returns the peft wrapper, and the names in it of those of the base's weights that the file has replaced.
        """
        from peft import get_peft_model, set_peft_model_state_dict

        if self.config.is_prompt_learning:
            raise UserError(f"{self.name} is a {self.config.peft_type.value} adapter. Only LoRA can be loaded.")
        vocab_size = self.resized_vocabulary(base_config)
        if vocab_size:
            _resize_vocabulary(base, vocab_size)
        if find_file(self.name, "generation_config.json"):
            base.generation_config = GenerationConfig.from_pretrained(self.name, **download_arguments(self.name))

        config = copy.deepcopy(self.config)
        config.inference_mode = False
        config.base_model_name_or_path = base.name_or_path
        model = get_peft_model(base, config)
        try:
            report = set_peft_model_state_dict(model, self.weights)
        except KeyError as error:
            raise self._misfit(f"its file lacks {error}") from error
        except RuntimeError as error:
            raise self._misfit(str(error).strip().splitlines()[-1].strip().rstrip(".")) from error

        # Tied weights have several names, and one is enough.
        missing_names = set(report.missing_keys)
        loaded = {
            weight for name, weight in model.named_parameters(remove_duplicate=False) if name not in missing_names
        }
        self._require_all_matched(model, report.unexpected_keys, loaded)
        return model, [
            name for name, weight in model.named_parameters() if weight in loaded and not weight.requires_grad
        ]

    def _require_all_matched(self, model: Any, unexpected_keys: list[str], loaded: set[Tensor]) -> None:
        # When peft saves the embeddings, it adds copies of their trained weights under keys that it does not read.
        copies = {name.replace(".default", "") for name in model.state_dict()}
        unmatched = [key.replace(".default", "") for key in unexpected_keys if key not in copies]
        if unmatched:
            raise self._misfit(f"{len(unmatched)} of its keys match nothing in the model: {_some_of(unmatched)}")
        missing = [
            name.replace(".default", "")
            for name, weight in model.named_parameters()
            if is_adapter_weight(name, model) and weight not in loaded
        ]
        if missing:
            raise self._misfit(f"its file lacks {len(missing)} weights that its config asks for: {_some_of(missing)}")

    def _misfit(self, fault: str) -> UserError:
        return UserError(
            f"The adapter {self.name} does not fit its base {self.config.base_model_name_or_path}: {fault}.\n"
            "Check base_model_name_or_path and target_modules in its adapter_config.json."
        )


def _some_of(keys: list[str]) -> str:
    more = ", ..." if len(keys) > _MAX_NAMED_KEYS else ""
    return ", ".join(keys[:_MAX_NAMED_KEYS]) + more


def _tokenizer_size(name: str) -> int:
    """The number of tokens of the tokenizer in `name`, or 0 if it has none that loads."""
    with suppress(OSError, ValueError):
        if find_file(name, "tokenizer_config.json"):
            return len(AutoTokenizer.from_pretrained(name, **loading_arguments(name)))
    return 0


@torch.no_grad()
def _resize_vocabulary(model: Any, size: int) -> None:
    """New rows start as the mean of the old ones. transformers adds noise, which another machine may not repeat."""
    old_size = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if layer is not None:
            layer.weight[old_size:] = layer.weight[:old_size].mean(0, dtype=torch.float64)
    log.info("The adapter has a vocabulary of %d tokens, so its base is resized from %d.", size, old_size)
