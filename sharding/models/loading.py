"""Loading configs, tokenizers and models from a Hub id, a folder or an object, ready for a Sharder to place."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import patch_environment
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
)

from sharding.distributed.ranks import Ranks
from sharding.errors import UserError, first_line
from sharding.hub_outage import explain_hub_outage
from sharding.models import qlora
from sharding.models.adapter_layout import AdapterLayout, embedding_layers
from sharding.models.lora import (
    absolute_if_local,
    add_adapter,
    base_model_name,
    continue_adapter,
    has_adapter,
    load_adapter_config,
    untie_head_lora,
    unwrap_peft,
)
from sharding.models.multimodal import find_file, read_processor_files, source_config
from sharding.models.saved_adapter import SavedAdapter
from sharding.models.sequence_classifier import (
    ScalarHeadOptions,
    adapt_to_classifier,
    describes_classifier,
    require_language_model,
    with_scalar_head,
)
from sharding.models.unsharded_model import Fetchers, UnshardedModel, fetchers_from, meta_copy, sharded_loading
from sharding.options import Lora, SharderOptions

log = logging.getLogger("policy_zoo")

ALREADY_QUANTIZED = (
    "The model is quantized. Use its unquantized weights, or --load_in_4bit for bitsandbytes' 4-bit ones."
)


class LoadedPolicy(NamedTuple):
    """The `model` to train, whether it `has_new_adapter`, and what saving it needs beside its weights."""

    model: UnshardedModel
    has_new_adapter: bool
    adapter_layout: AdapterLayout | None
    processor_files: dict[str, bytes]


class _LoadedModel(NamedTuple):
    """A model, the fetchers of its placeholder weights, and the names of base weights that its adapter replaced."""

    module: Any
    fetchers: Fetchers
    changed_base_names: list[str]


def load_config(source: Any, flag: str = "--model_name_or_path") -> Any:
    """Load a model's Hugging Face config, without its weights.

    For an adapter, this is the config of its base, with the adapter's vocabulary size.

    Args:
        source: A Hub id, a folder or a model object.
        flag: The flag that gave `source`, to name in an error.
    """
    if not isinstance(source, str):
        if not isinstance(source, PreTrainedModel) and not hasattr(source, "get_base_model"):
            raise UserError(f"{flag} must be a name, a folder or a Hugging Face model, not {type(source).__name__}.")
        return source.config
    if (Path(source) / "policy_zoo.json").exists():
        raise UserError(
            f"{flag} {source} is a checkpoint. Continue its run with --resume_from_checkpoint, or make it a model with "
            "python -m algos.export."
        )
    with explain_load_errors("a model", source, check=flag):
        config = AutoConfig.from_pretrained(base_model_name(source), trust_remote_code=False)
        adapter_config = load_adapter_config(source)
        vocab_size = adapter_config and SavedAdapter(source, adapter_config).resized_vocabulary(config)
    if vocab_size:
        config.get_text_config().vocab_size = vocab_size
    return config


def load_tokenizer(source: Any, model: Any) -> Any:
    """Load a tokenizer.

    Args:
        source: A Hub id, a folder, a tokenizer object, which is returned as it is, or None for the model's tokenizer.
        model: The model's Hub id, folder or object. It is used only if `source` is None.
    """
    if source is not None and not isinstance(source, str):
        return source
    name = source
    if not name:
        name = model if isinstance(model, str) else model.name_or_path
    if not name:
        raise UserError("The model was built in memory, so it has no tokenizer to load. Pass tokenizer=...")
    with explain_load_errors("a tokenizer", name, check="--tokenizer_name_or_path"):
        if load_adapter_config(name) and not find_file(name, "tokenizer_config.json"):
            name = base_model_name(name)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # For a folder without a tokenizer, transformers returns one that has only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it holds no vocabulary.")
        return tokenizer


def adapter_of(source: Any) -> Lora | None:
    """The adapter that a model already has, which training would continue, or None. Only its rank `r` is filled in.

    Args:
        source: A Hub id, a folder or a model object.
    """
    if isinstance(source, str):
        with explain_load_errors("a model", source, check="--model_name_or_path"):
            config = load_adapter_config(source)
    else:
        configs = getattr(source, "peft_config", {})
        config = next(iter(configs.values()), None)
    if config is None:
        return None
    return Lora(r=getattr(config, "r", None))


def load_processor_files(source: Any, lm: Any) -> dict[str, bytes]:
    """The files of the processor that comes with `source`, or else with its base. `lm` was loaded from `source`."""
    is_name = isinstance(source, str)
    names = [name for name in (source if is_name else None, lm.name_or_path) if name]
    if not names:
        return {}
    with explain_load_errors("a processor", names[0], check="that its files are complete"):
        # Only a model that has a config for each modality is worth the requests to the Hub.
        is_multimodal = bool((source_config(lm) or lm.config).sub_configs)
        return read_processor_files(list(dict.fromkeys(names)), download=is_name and is_multimodal)


def load_trainable(
    source: Any, options: SharderOptions, ranks: Ranks, bf16: bool = False, head: ScalarHeadOptions | None = None
) -> LoadedPolicy:
    """Load the model to train, and add or continue its adapter.

    Args:
        source: A Hub id, a folder, or a model object, which is changed in place.
        options: The seed, and the LoRA and 4-bit settings.
        ranks: The run's processes, which all call this at once.
        bf16: Whether an adapter's base is loaded in bf16. Trainable weights are always float32.
        head: What replaces its LM head, if anything.
    """
    if head and options.load_in_4bit and not isinstance(source, str):
        raise UserError("With --load_in_4bit, a critic or a reward model cannot be a model object. Give its folder.")
    torch.manual_seed(options.seed)  # for weights that are made here: an adapter, or a head that the checkpoint lacks
    bf16_base = bf16 and bool(options.lora or adapter_of(source))
    model, fetchers, changed_base_names = _load_model(
        source, ranks, options.load_in_4bit, AutoModelForCausalLM, bf16_base, head
    )
    _prepare_weights(model, options.load_in_4bit, bf16_base)

    has_new_adapter = False
    if has_adapter(model):
        continue_adapter(model, options.lora)
    elif options.lora:
        model = add_adapter(model, options.lora)
        has_new_adapter = True
        if not isinstance(source, str) and head is None:
            log.warning("Only the adapter is saved. If the model was changed in memory, save it as the base first.")

    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("All of the model's weights are frozen. Call model.requires_grad_(True), or use LoRA.")
    for weight in model.parameters():
        if weight.requires_grad and weight.dtype != torch.float32:  # in a model object whose base stays in bf16
            weight.data = weight.float()
    model.eval()  # for all of training, which switches off every kind of dropout and router noise

    adapter_layout = None
    if has_adapter(model):
        if not isinstance(source, str):
            changed_base_names = _adapted_embedding_names(model)
        adapter_layout = AdapterLayout.of(model, changed_base_names, has_new_adapter and head is None)
    processor_files = {} if head else load_processor_files(source, unwrap_peft(model))
    return LoadedPolicy(UnshardedModel(model, fetchers), has_new_adapter, adapter_layout, processor_files)


def load_frozen(
    source: Any, options: SharderOptions, ranks: Ranks, kind: Any, bf16: bool, head: ScalarHeadOptions | None = None
) -> UnshardedModel:
    """Load a model for inference only.

    Args:
        source: A model object, which is copied, or a Hub id or folder, which is quantized if the policy is.
        options: The seed and the 4-bit setting.
        ranks: The run's processes, which all call this at once.
        kind: The transformers class that loads a Hub id or a folder.
        bf16: Whether the weights are loaded in bf16.
        head: What replaces its LM head, if anything.
    """
    torch.manual_seed(options.seed)
    is_object = not isinstance(source, str)
    load_in_4bit = options.load_in_4bit and not is_object
    model, fetchers, _ = _load_model(source, ranks, load_in_4bit, kind, bf16, head)
    untie_head_lora(model)
    unsharded = UnshardedModel.copy_of(model, model.get_parameter) if is_object else UnshardedModel(model, fetchers)
    _prepare_weights(unsharded.module, load_in_4bit, bf16)
    return unsharded


@contextmanager
def explain_load_errors(what: str, name: str, check: str) -> Iterator[None]:
    """Turn a library's failure to load `what` from `name` into an error that names an outage, or what to `check`."""
    no_folder = "" if Path(name).is_dir() else f"If you meant a folder, there is none at {Path(name).absolute()}."
    try:
        with explain_hub_outage(f"Cannot load {what} from {name!r}", no_folder):
            yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load {what} from {name!r}: {first_line(error)}\nCheck {check}.") from error


def _adapted_embedding_names(model: Any) -> list[str]:
    """The base's weights under a LoRA on the embeddings or the head. As peft does, we take an object's for changed."""
    adapted = [layer for layer in embedding_layers(unwrap_peft(model)) if hasattr(layer, "base_layer")]
    weights = {weight for layer in adapted for weight in layer.base_layer.parameters()}
    return [name for name, weight in model.named_parameters() if weight in weights]


def _load_model(
    source: Any, ranks: Ranks, load_in_4bit: bool, kind: Any, bf16: bool, head: ScalarHeadOptions | None
) -> _LoadedModel:
    """The model, the same in every rank."""
    if isinstance(source, str):
        what = "a causal language model" if kind is AutoModelForCausalLM else "a model"
        with explain_load_errors(what, source, check="that its files are complete"):
            return _from_pretrained(source, ranks, load_in_4bit, kind, bf16, head)
    if getattr(source, "is_quantized", False) and not load_in_4bit:
        raise UserError(ALREADY_QUANTIZED)
    for tensor in (*source.parameters(), *source.buffers()):
        ranks.adopt_first(tensor)  # each rank may have drawn its own random weights
    if head is None:
        return _LoadedModel(source, {}, [])
    if not head.copies_source:
        return _LoadedModel(with_scalar_head(source, head), {}, [])
    copied = meta_copy(source).float()
    return _LoadedModel(with_scalar_head(copied, head), fetchers_from(copied, source.get_parameter), [])


def _from_pretrained(
    name: str, ranks: Ranks, load_in_4bit: bool, kind: Any, bf16: bool, head: ScalarHeadOptions | None
) -> _LoadedModel:
    """Load a model, or an adapter with its base. With `bf16`, for frozen weights, each matrix is cast as it is read."""
    adapter_config = load_adapter_config(name)
    base_name = absolute_if_local(base_model_name(name))
    config = AutoConfig.from_pretrained(base_name, trust_remote_code=False)
    if getattr(config, "quantization_config", None) and not load_in_4bit:
        raise UserError(ALREADY_QUANTIZED)

    adapter = SavedAdapter(name, adapter_config) if adapter_config else None
    if kind is AutoModelForCausalLM and not head:
        require_language_model(config, name)
    if head and describes_classifier(config):
        kind = AutoModelForSequenceClassification
    if adapter and kind is AutoModelForCausalLM and adapter.needs_wrapper(config):
        kind = AutoModelForImageTextToText

    weight_reading = _weight_reading(config, adapter_config, ranks, load_in_4bit, bf16)
    quantization = qlora.quantization_arguments(ranks.device) if load_in_4bit else {}
    # If accelerate's config has set this variable, transformers would leave all ranks but rank 0 with zeros.
    with weight_reading as fetchers, patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        model = kind.from_pretrained(base_name, dtype=torch.float32, trust_remote_code=False, **quantization)
    if head:
        model = with_scalar_head(model, head)
    if adapter is None:
        return _LoadedModel(model, fetchers, [])
    if head:
        adapt_to_classifier(adapter, model)
    model, changed_base_names = adapter.load_onto(model, config)
    return _LoadedModel(model, fetchers, changed_base_names)


def require_shardable_base(adapter_config: Any) -> None:
    """Refuse an adapter that needs its base in full, for a run whose ranks each load a shard."""
    if _rewrites_base(adapter_config):
        kind = adapter_config.init_lora_weights
        raise UserError(f"A {kind} adapter rewrites its base, which no rank holds in full. Merge it first.")


def _rewrites_base(adapter_config: Any) -> bool:
    return getattr(adapter_config, "init_lora_weights", True) not in (True, False, "gaussian")  # as PiSSA does


def _weight_reading(
    config: Any, adapter_config: Any, ranks: Ranks, load_in_4bit: bool, bf16: bool
) -> AbstractContextManager[Fetchers]:
    """The context for `from_pretrained`, which shards or casts each matrix as it is read where that is possible."""
    shard_on_load = ranks.size > 1 and not load_in_4bit
    if shard_on_load:
        require_shardable_base(adapter_config)

    needs_real_weights = (
        load_in_4bit or _rewrites_base(adapter_config) or getattr(adapter_config, "modules_to_save", None)
    )
    cast_on_load = bf16 and not needs_real_weights
    if not shard_on_load and not cast_on_load:
        return nullcontext({})
    vocab_size = getattr(config.get_text_config(), "vocab_size", None)
    return sharded_loading(ranks, vocab_size, cast_on_load)


def _prepare_weights(model: Any, load_in_4bit: bool, bf16: bool) -> None:
    """Cast to float32 whatever is not to be stored in 4 bits or bf16, and stop the model from rescaling its weights."""
    if load_in_4bit:
        qlora.prepare_4bit(model)
    elif bf16:
        # Each weight gets its dtype as it is placed, so a bf16 model object is never upcast all at once.
        for buffer in model.buffers():
            if buffer.is_floating_point():
                buffer.data = buffer.float()
    else:
        model.to(torch.float32)  # an update of 1e-6 is smaller than the gap between bf16 numbers
    if hasattr(model.config, "rescale_every"):
        model.config.rescale_every = 0  # or RWKV divides its weights in place whenever it runs in eval mode
