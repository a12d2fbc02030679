"""From a Hub id, a folder or an object to a model that a Sharder can place."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import find_adapter_config_file

from sharding.errors import UserError, first_line
from sharding.launch.ranks import Ranks
from sharding.models import quantized
from sharding.models.stream import is_adapters
from sharding.models.unplaced import Fetchers, Unplaced, in_pieces
from sharding.options import Lora, Options

log = logging.getLogger("policy_zoo")

_QUANTIZED = "The model is quantized. Use its unquantized weights, or --load_in_4bit for bitsandbytes' 4-bit ones."


@contextmanager
def _loading(what: str, name: str, flag: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load {what} from {name!r}: {first_line(error)}\nCheck {flag}.") from error


def _adapter_config(name: str) -> Any:
    if find_adapter_config_file(name) is None:
        return None
    from peft import PeftConfig

    return PeftConfig.from_pretrained(name)


def _base_name(name: str) -> str:
    """The base model's name, if `name` holds an adapter."""
    return getattr(_adapter_config(name), "base_model_name_or_path", None) or name


def load_config(source: Any, flag: str = "--model_name_or_path") -> Any:
    """The model's configuration, without its weights."""
    if not isinstance(source, str):
        if not isinstance(source, PreTrainedModel) and not hasattr(source, "get_base_model"):
            raise UserError(f"{flag} must be a name, a folder or a Hugging Face model, not {type(source).__name__}.")
        return source.config
    if (Path(source) / "policy_zoo.json").exists():
        raise UserError(
            f"{flag} {source} is a checkpoint. Go on with --resume_from_checkpoint, or make it a model with "
            "python -m algos.export."
        )
    with _loading("a model", source, flag):
        return AutoConfig.from_pretrained(_base_name(source), trust_remote_code=False)


def load_tokenizer(source: Any, model: Any) -> Any:
    """The tokenizer that `source` is or names, or else the model's own."""
    if source is not None and not isinstance(source, str):
        return source
    name = source or (model if isinstance(model, str) else model.name_or_path)
    if not name:
        raise UserError("The model was built in memory, so it has no tokenizer to load. Pass tokenizer=...")
    with _loading("a tokenizer", name, "--tokenizer_name_or_path"):
        if not (Path(name) / "tokenizer_config.json").exists():
            name = _base_name(name)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
            raise ValueError("it holds no vocabulary.")
        return tokenizer


def _load_weights(name: str, ranks: Ranks, load_in_4bit: bool, kind: Any, bf16: bool) -> tuple[Any, Fetchers]:
    """With `bf16`, for weights that are frozen, each matrix is rounded as it is read."""
    with _loading("a causal language model" if kind is AutoModelForCausalLM else "a model", name, "that it is whole"):
        adapter, base = _adapter_config(name), _base_name(name)
        # An adapter records its base's name, which has to hold from any working directory.
        base = str(Path(base).resolve()) if Path(base).exists() else base
        config = AutoConfig.from_pretrained(base, trust_remote_code=False)
        is_quantized = bool(getattr(config, "quantization_config", None))
        if is_quantized and not load_in_4bit:
            raise UserError(_QUANTIZED)
        split = ranks.size > 1 and not load_in_4bit
        init = getattr(adapter, "init_lora_weights", True)
        rewrites_base = init not in (True, False, "gaussian")
        if split and rewrites_base:
            raise UserError(f"A {init} adapter rewrites its base, which no rank holds whole. Merge it first.")
        options = quantized.loading_options(ranks.device) if load_in_4bit else {}
        vocabulary = getattr(config.get_text_config(), "vocab_size", None)
        needs_values = load_in_4bit or rewrites_base or getattr(adapter, "modules_to_save", None)
        rounds = bf16 and not needs_values
        reading: Any = in_pieces(ranks, vocabulary, rounds) if split or rounds else nullcontext({})
        # With this from accelerate's config, transformers would leave all ranks but the first with zeros.
        with reading as fetchers, patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            model = kind.from_pretrained(base, dtype=torch.float32, trust_remote_code=False, **options)
        if adapter is None:
            return model, fetchers
        from peft import PeftModel

        return PeftModel.from_pretrained(model, name, is_trainable=True, torch_device="cpu"), fetchers


def _load(source: Any, ranks: Ranks, load_in_4bit: bool, kind: Any, bf16: bool) -> tuple[Any, Fetchers]:
    if isinstance(source, str):
        return _load_weights(source, ranks, load_in_4bit, kind, bf16)
    if getattr(source, "is_quantized", False) and not load_in_4bit:
        raise UserError(_QUANTIZED)
    for tensor in (*source.parameters(), *source.buffers()):
        ranks.adopt_first(tensor)  # each rank may have drawn its own random weights
    return source, {}


def _settle(model: Any, load_in_4bit: bool, bf16: bool) -> None:
    if load_in_4bit:
        quantized.prepare_4bit(model)
    elif bf16:  # each weight gets its dtype as it is placed, so a bf16 object is never widened as a whole
        for buffer in model.buffers():
            buffer.data = buffer.float() if buffer.is_floating_point() else buffer
    else:
        model.to(torch.float32)  # a step of 1e-6 is smaller than the gap between bf16 numbers
    if hasattr(model.config, "rescale_every"):
        model.config.rescale_every = 0  # or RWKV divides its weights in place whenever it runs in eval mode


def add_adapter(model: Any, lora: Lora) -> Any:
    from peft import LoraConfig, get_peft_model

    named = [] if lora.target_modules == ["all-linear"] else lora.target_modules or []
    for target in named:  # peft is content if just one of them matches
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            raise UserError(f"Cannot add LoRA: the model has no module {target!r}. Check --lora_target_modules.")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r or 16,
        lora_alpha=lora.alpha or 32,
        target_modules=named or "all-linear",
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"Cannot add LoRA: {first_line(error)}\nSet --lora_target_modules.") from error


def _continue_adapter(model: Any, lora: Lora | None) -> None:
    for config in model.peft_config.values():
        if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
            raise UserError("The model has an adapter that is not plain LoRA. Merge it into the model first.")
    if lora not in (None, Lora()):
        raise UserError(
            "The model already has an adapter, which training continues, so --lora_r, --lora_alpha and "
            "--lora_target_modules do not apply. Drop them, or merge the adapter first to train a new one."
        )
    # Adapters are loaded frozen by default, and selecting one makes it trainable.
    if hasattr(model, "get_base_model"):
        model.set_adapter(model.active_adapter)
    else:
        model._hf_peft_config_loaded = True  # transformers is not told when peft adds an adapter in place
        model.set_adapter(model.active_adapters())
    log.info("Training continues the model's LoRA adapter.")


def load_trainable(source: Any, options: Options, ranks: Ranks, bf16: bool = False) -> tuple[Unplaced, bool]:
    """The model to train, and whether it got a new adapter. A model object is used in place.

    With `bf16`, an adapter's base is read in bf16.
    """
    torch.manual_seed(options.seed)  # for weights that are made here: an adapter, or a head that the checkpoint lacks
    bf16_base = bf16 and bool(options.lora or adapter_of(source))
    model, fetchers = _load(source, ranks, options.load_in_4bit, AutoModelForCausalLM, bf16_base)
    _settle(model, options.load_in_4bit, bf16_base)

    lora, has_adapter = options.lora, bool(getattr(model, "peft_config", None))
    if has_adapter:
        _continue_adapter(model, lora)
    elif lora:
        model = add_adapter(model, lora)
        if not isinstance(source, str):
            log.warning("Only the adapter is saved. If the model was changed in memory, save it as the base first.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("All of the model's weights are frozen. Call model.requires_grad_(True), or use LoRA.")
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype != torch.float32:  # in an object whose base stays in bf16
            weight.data = weight.float()
    # Eval mode throughout is what switches off every kind of dropout and router noise.
    return Unplaced(model.eval(), fetchers), bool(lora) and not has_adapter


def adapter_of(source: Any) -> Lora | None:
    """The rank of the adapter that a model already has, which training continues."""
    if isinstance(source, str):
        with _loading("a model", source, "--model_name_or_path"):
            config = _adapter_config(source)
    else:
        config = next(iter(getattr(source, "peft_config", {}).values()), None)
    return None if config is None else Lora(r=getattr(config, "r", None))


def base_names(model: Any) -> list[str]:
    """Of the frozen weights under an adapter, which no checkpoint stores. A model without an adapter has none."""
    if not getattr(model, "peft_config", None):
        return []
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    return [name for name in frozen if not is_adapters(name, model)]


def load_frozen(source: Any, options: Options, ranks: Ranks, kind: Any, bf16: bool) -> Unplaced:
    """A model to read from. A model object is copied, and one that is named is quantized if the policy is."""
    torch.manual_seed(options.seed)
    load_in_4bit = options.load_in_4bit and isinstance(source, str)
    model, fetchers = _load(source, ranks, load_in_4bit, kind, bf16)
    unplaced = Unplaced(model, fetchers) if isinstance(source, str) else Unplaced.copy_of(model, model.get_parameter)
    _settle(unplaced.module, load_in_4bit, bf16)
    return unplaced
