"""Loading models from a Hub id, a folder or an object, ready for a Sharder to place."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate.utils import patch_environment
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from sharding.distributed.ranks import Ranks
from sharding.errors import UserError
from sharding.models import qlora
from sharding.models.adapter_layout import AdapterLayout, embedding_layers
from sharding.models.lora import (
    absolute_if_local,
    base_model_name,
    continue_adapter,
    has_adapter,
    load_adapter_config,
    untie_head_lora,
    untie_head_lora_to_train,
    unwrap_peft,
)
from sharding.models.metadata import adapter_of, explain_load_errors, load_processor_files
from sharding.models.model_files import read_config
from sharding.models.new_adapter import add_adapter, check_new_adapter, lora_config, reads_base, starts_as_its_base
from sharding.models.saved_adapter import SavedAdapter
from sharding.models.sequence_classifier import (
    ScalarHeadOptions,
    adapt_to_classifier,
    describes_classifier,
    require_language_model,
    with_scalar_head,
)
from sharding.models.unsharded_model import Fetchers, UnshardedModel, fetchers_from, meta_copy, sharded_loading
from sharding.options import SharderOptions
from sharding.source_arguments import config_changes, loading_arguments

log = logging.getLogger("policy_zoo")

ALREADY_QUANTIZED = (
    "The model is quantized. Use its unquantized weights, or --load_in_4bit for bitsandbytes' 4-bit ones."
)


class LoadedPolicy(NamedTuple):
    """The `model` to train, whether with its adapter off it `starts_as_its_base`, and what saving it needs."""

    model: UnshardedModel
    starts_as_its_base: bool
    adapter_layout: AdapterLayout | None
    processor_files: dict[str, bytes]


class _LoadedModel(NamedTuple):
    """A model, the fetchers of its placeholder weights, and the names of base weights that its adapter replaced."""

    module: Any
    fetchers: Fetchers
    changed_base_names: list[str]


class _Storage(NamedTuple):
    """What happens to each matrix as it is read: whether a frozen one is cast to `bf16`, and a 4-bit one `packed`."""

    bf16: bool
    packed: bool


def load_trainable(
    source: Any,
    options: SharderOptions,
    ranks: Ranks,
    bf16: bool = False,
    head: ScalarHeadOptions | None = None,
    pack_4bit: bool = False,
) -> LoadedPolicy:
    """Load the model to train, and add or continue its adapter.

    Args:
        source: A Hub id, a folder, or a model object, which is changed in place.
        options: The seed, and the LoRA and 4-bit settings.
        ranks: The run's processes, which all call this at once.
        bf16: Whether an adapter's base is loaded in bf16. Trainable weights are always float32.
        head: What replaces its LM head, if anything.
        pack_4bit: Whether 4-bit weights are packed with their scales, and sharded as they are read.
    """
    if head and options.load_in_4bit and not isinstance(source, str):
        raise UserError("With --load_in_4bit, a critic or a reward model cannot be a model object. Give its folder.")
    if options.lora and options.lora.settings:
        check_new_adapter(options.lora, ranks.size, options.load_in_4bit)
    torch.manual_seed(options.seed)  # for weights that are made here: an adapter, or a head that the checkpoint lacks
    bf16_base = bf16 and bool(options.lora or adapter_of(source))
    casts_on_load = bf16_base and not (options.lora and _needs_unrounded_base(lora_config(options.lora)))
    storage = _Storage(casts_on_load, pack_4bit and options.load_in_4bit)
    model, fetchers, changed_base_names = _load_model(source, ranks, options, AutoModelForCausalLM, storage, head)
    _prepare_weights(model, options.load_in_4bit, bf16_base)

    has_new_adapter = False
    if has_adapter(model):
        continue_adapter(model, options.lora)
    elif options.lora:
        model = add_adapter(model, options.lora, fetchers)
        untie_head_lora_to_train(model)
        has_new_adapter = True
        if config_changes(source) and head is None:
            log.warning("The adapter's files lack --model_init_kwargs. Give them again wherever its base is loaded.")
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
    is_base = has_new_adapter and starts_as_its_base(model.active_peft_config)
    return LoadedPolicy(UnshardedModel(model, fetchers), is_base, adapter_layout, processor_files)


def load_frozen(
    source: Any,
    options: SharderOptions,
    ranks: Ranks,
    kind: Any,
    bf16: bool,
    head: ScalarHeadOptions | None = None,
    pack_4bit: bool = False,
) -> UnshardedModel:
    """Load a model for inference only.

    Args:
        source: A model object, which is copied, or a Hub id or folder, which is quantized if the policy is.
        options: The seed and the 4-bit setting.
        ranks: The run's processes, which all call this at once.
        kind: The transformers class that loads a Hub id or a folder.
        bf16: Whether the weights are loaded in bf16.
        head: What replaces its LM head, if anything.
        pack_4bit: Whether 4-bit weights are packed with their scales, and sharded as they are read.
    """
    torch.manual_seed(options.seed)
    is_object = not isinstance(source, str)
    load_in_4bit = options.load_in_4bit and not is_object
    storage = _Storage(bf16, pack_4bit and load_in_4bit)
    model, fetchers, _ = _load_model(source, ranks, replace(options, load_in_4bit=load_in_4bit), kind, storage, head)
    untie_head_lora(model)
    unsharded = UnshardedModel.copy_of(model, model.get_parameter) if is_object else UnshardedModel(model, fetchers)
    _prepare_weights(unsharded.module, load_in_4bit, bf16)
    return unsharded


def _adapted_embedding_names(model: Any) -> list[str]:
    """The base's weights under a LoRA on the embeddings or the head. As peft does, we take an object's for changed."""
    adapted = [layer for layer in embedding_layers(unwrap_peft(model)) if hasattr(layer, "base_layer")]
    weights = {weight for layer in adapted for weight in layer.base_layer.parameters()}
    return [name for name, weight in model.named_parameters() if weight in weights]


def _load_model(
    source: Any, ranks: Ranks, options: SharderOptions, kind: Any, storage: _Storage, head: ScalarHeadOptions | None
) -> _LoadedModel:
    """The model, the same in every rank."""
    if isinstance(source, str):
        what = "a causal language model" if kind is AutoModelForCausalLM else "a model"
        with explain_load_errors(what, source, check="that its files are complete"):
            return _from_pretrained(source, ranks, options, kind, storage, head)
    if getattr(source, "is_quantized", False) and not options.load_in_4bit:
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
    name: str, ranks: Ranks, options: SharderOptions, kind: Any, storage: _Storage, head: ScalarHeadOptions | None
) -> _LoadedModel:
    """Load a model, or an adapter with its base."""
    adapter_config = load_adapter_config(name)
    base_name = absolute_if_local(base_model_name(name))
    config = read_config(base_name)
    load_in_4bit = options.load_in_4bit
    if getattr(config, "quantization_config", None) and not load_in_4bit:
        raise UserError(ALREADY_QUANTIZED)

    adapter = SavedAdapter(name, adapter_config) if adapter_config else None
    if kind is AutoModelForCausalLM and not head:
        require_language_model(config, name)
    if head and describes_classifier(config):
        kind = AutoModelForSequenceClassification
    if adapter and kind is AutoModelForCausalLM and adapter.needs_wrapper(config):
        kind = AutoModelForImageTextToText

    weight_reading = _weight_reading(config, adapter_config, ranks, load_in_4bit, storage)
    arguments = loading_arguments(base_name) | config_changes(base_name)
    if load_in_4bit:
        arguments |= qlora.quantization_arguments(options, torch.device("cpu") if storage.packed else ranks.device)
    # If accelerate's config has set this variable, transformers would leave all ranks but rank 0 with zeros.
    with weight_reading as fetchers, patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        model = kind.from_pretrained(base_name, dtype=torch.float32, **arguments)
    model.name_or_path = base_name  # so that its other files are read at the same revision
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
    if reads_base(adapter_config):
        kind = adapter_config.init_lora_weights
        raise UserError(f"A {kind} adapter rewrites its base, which no rank holds in full. Merge it first.")


def _needs_unrounded_base(adapter_config: Any) -> bool:
    """Whether some of the adapter's float32 weights start from its base's."""
    return reads_base(adapter_config) or bool(getattr(adapter_config, "modules_to_save", None))


@contextmanager
def _weight_reading(
    config: Any, adapter_config: Any, ranks: Ranks, load_in_4bit: bool, storage: _Storage
) -> Iterator[Fetchers]:
    """The context for `from_pretrained`, which shards or casts each matrix as it is read where that is possible."""
    if load_in_4bit and not storage.packed:
        yield {}
        return
    shard_on_load = ranks.size > 1 or storage.packed
    if shard_on_load:
        require_shardable_base(adapter_config)

    cast_on_load = storage.bf16 and not _needs_unrounded_base(adapter_config)
    if not shard_on_load and not cast_on_load:
        yield {}
        return
    vocab_size = getattr(config.get_text_config(), "vocab_size", None)
    packing = qlora.packed_loading(ranks.device) if storage.packed else nullcontext()
    with packing, sharded_loading(ranks, vocab_size, cast_on_load) as fetchers:  # the second takes the first's weights
        yield fetchers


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
