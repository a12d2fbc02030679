"""A model's name together with how to load it: its revision, changes to its config, and whether its code may run.

Importing this module does not import torch.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sharding.errors import UserError

# The arguments of `from_pretrained` that say where a repository's files come from.
_DOWNLOAD_ARGUMENTS = ("revision", "cache_dir", "local_files_only")
# Those that choose a precision, a device or a kernel, which the run does itself.
_IGNORED_ARGUMENTS = (
    *("dtype", "torch_dtype", "device_map", "max_memory", "offload_folder", "low_cpu_mem_usage", "use_cache"),
    *("attn_implementation", "experts_implementation", "use_kernels", "use_safetensors"),
)
_LOG_IN = "It would be written to config.yaml. Log in with `hf auth login`, or set HF_TOKEN."
_USE_4BIT = "Use --load_in_4bit, with --bnb_4bit_quant_type and --use_bnb_nested_quant."
_USE_A_FOLDER = "Save that model to a folder of its own, and give the folder."
_REFUSED_ARGUMENTS = {
    **dict.fromkeys(("token", "use_auth_token"), _LOG_IN),
    **dict.fromkeys(("quantization_config", "load_in_4bit", "load_in_8bit"), _USE_4BIT),
    **dict.fromkeys(("subfolder", "variant", "gguf_file", "config", "state_dict"), _USE_A_FOLDER),
    "proxies": "Set HTTPS_PROXY.",
}

_trusts_all: ContextVar[bool] = ContextVar("trusts_all", default=False)


class ModelSource(str):
    """A Hub id or a folder that carries `arguments` for `from_pretrained`. It goes wherever a model's name does."""

    arguments: Mapping[str, Any]


def model_source(
    source: Any, revision: str | None = None, init_kwargs: Mapping[str, Any] | None = None, prefix: str = ""
) -> Any:
    """A model's name, as a `str` that this package loads at `revision` and with `init_kwargs`.

    Args:
        source: A Hub id or a folder. A model object is returned as it is.
        revision: A branch, a tag or a commit. A folder has none, so it is ignored there, with a warning.
        init_kwargs: Arguments for `from_pretrained`, as `checked_init_kwargs` returns them.
        prefix: What comes before `model_revision` in the flag's name, such as "teacher_".
    """
    arguments = dict(init_kwargs or {})
    inner_revision = arguments.pop("revision", None)
    revisions = {revision, inner_revision} - {None, "main"}
    if len(revisions) > 1:
        raise UserError(
            f"--{prefix}model_revision is {revision}, and --{prefix}model_init_kwargs has {inner_revision}. Drop one."
        )
    if isinstance(source, ModelSource) or not (arguments or revisions):
        return source
    if not isinstance(source, str):
        flags = f"--{prefix}model_revision and --{prefix}model_init_kwargs"
        warnings.warn(f"{flags} have no effect on a model object, which is loaded already.", stacklevel=4)
        return source
    for name in revisions:
        if Path(source).is_dir():
            warnings.warn(f"--{prefix}model_revision {name} has no effect, as {source} is a folder.", stacklevel=4)
        else:
            arguments["revision"] = name
    return with_arguments(source, arguments)


def checked_init_kwargs(init_kwargs: Mapping[str, Any] | None, flag: str) -> dict[str, Any] | None:
    """Those of a user's arguments for `from_pretrained` that have an effect here. A warning names the others.

    Args:
        init_kwargs: The arguments. One that cannot be honoured raises `UserError`.
        flag: The flag that gave them, to name in a message.
    """
    given = dict(init_kwargs or {})
    for name, remedy in _REFUSED_ARGUMENTS.items():
        if given.pop(name, None):
            raise UserError(f"{flag} cannot have {name}. {remedy}")
    if not isinstance(given.get("trust_remote_code"), bool | None):  # the text "false" would count as true
        raise UserError(f"trust_remote_code in {flag} must be true or false, without quotes.")
    if not isinstance(given.get("revision"), str | None):
        raise UserError(f"revision in {flag} must be text. Put it in quotes.")
    ignored = [name for name in _IGNORED_ARGUMENTS if given.pop(name, None) is not None]
    if ignored:
        warnings.warn(
            f"In {flag}, {', '.join(ignored)} has no effect. The run chooses the device and the kernels, and --bf16 "
            "sets the precision.",
            stacklevel=4,
        )
    return given or None


@contextmanager
def trusting_remote_code(trusts: bool) -> Iterator[None]:
    """If `trusts`, every model and tokenizer that this package loads within the block may run its repository's code."""
    token = _trusts_all.set(trusts)
    try:
        yield
    finally:
        _trusts_all.reset(token)


def with_arguments(name: str, arguments: Mapping[str, Any]) -> ModelSource:
    """`name`, carrying just these `arguments`."""
    source = ModelSource(name)
    source.arguments = arguments
    return source


def arguments_of(name: Any) -> dict[str, Any]:
    """All that `name` carries, which for a plain `str` is nothing."""
    return dict(getattr(name, "arguments", {}))


def download_arguments(name: Any) -> dict[str, Any]:
    """The arguments for any function that fetches a file of the repository `name`."""
    return {key: value for key, value in arguments_of(name).items() if key in _DOWNLOAD_ARGUMENTS}


def loading_arguments(name: Any) -> dict[str, Any]:
    """The arguments for an auto class's `from_pretrained`. Trust is always stated, or transformers would prompt."""
    trusts = _trusts_all.get() or bool(arguments_of(name).get("trust_remote_code"))
    return download_arguments(name) | {"trust_remote_code": trusts}


def config_changes(name: Any) -> dict[str, Any]:
    """The values that replace those in the config of the model `name`."""
    others = (*_DOWNLOAD_ARGUMENTS, "trust_remote_code")
    return {key: value for key, value in arguments_of(name).items() if key not in others}
