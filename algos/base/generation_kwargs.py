"""Reading `--generation_kwargs`: the keys of transformers' and vLLM's samplers that every Rollout can follow."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from rollout import Sampling
from sharding import Flag, UserError, validate_flags

_FLAG_OF_KEY = {
    **{item.name: item.name for item in fields(Sampling)},
    "max_new_tokens": "max_completion_length",
    "max_tokens": "max_completion_length",
}
_STRING_KEYS = ("stop", "stop_strings")
_TOKEN_KEYS = ("stop_token_ids", "eos_token_id")
_SPEED_AND_PADDING_KEYS = ("use_cache", "cache_implementation", "disable_compile", "pad_token_id", "bos_token_id")
# Settings that no Rollout has, each with the value that asks for what they all do anyway.
_FIXED_VALUES = {
    "do_sample": True,
    "include_stop_str_in_output": True,
    "ignore_eos": False,
    "num_beams": 1,
    "typical_p": 1,
    "min_tokens": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
_SHARED_KEYS = [*_FLAG_OF_KEY, *_STRING_KEYS, *_TOKEN_KEYS]


@dataclass(frozen=True)
class GenerationSettings:
    """What `--generation_kwargs` asks for.

    Attributes:
        flags: Values for the sampling flags, by the flag's name.
        stop_strings: Texts that end a sample.
        stop_token_ids: Tokens that end a sample, beside those of the model and the chat template.
    """

    flags: dict[str, Any] = field(default_factory=dict)
    stop_strings: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)

    @classmethod
    def read(cls, kwargs: Mapping[str, Any] | None) -> GenerationSettings:
        """The settings in `kwargs`. All keys that cannot be followed are refused in one `UserError`."""
        settings = cls()
        problems = []
        for key, value in (kwargs or {}).items():
            problem = None if value is None else settings._add(key, value)
            if problem:
                problems.append(problem)
        if problems:
            raise UserError(f"In --generation_kwargs, {' '.join(problems)}")
        return settings

    def override_flags(self, algorithm: Any) -> None:
        """Set the flags of `algorithm`, so that log-probs and lengths follow the values that are sampled with."""
        if not self.flags:
            return
        before = {name: getattr(algorithm, name) for name in self.flags}
        vars(algorithm).update(self.flags)
        try:
            validate_flags(algorithm)
        except UserError as error:
            raise UserError(f"In --generation_kwargs, {str(error).removeprefix('--')}") from None
        defaults = {item.name: item.default for item in Flag.of_fields(type(algorithm))}
        for name, old in before.items():
            new = getattr(algorithm, name)
            if old not in (new, defaults[name]):
                warnings.warn(f"--generation_kwargs changes --{name} from {old} to {new}.", stacklevel=4)

    def _add(self, key: str, value: Any) -> str | None:
        """Take one key, or return a sentence about why not."""
        items = list(value) if isinstance(value, list | tuple) else [value]
        if key in _FLAG_OF_KEY:
            value = 0 if key == "top_k" and value == -1 else value  # vLLM's older spelling of `off`
            if self.flags.setdefault(_FLAG_OF_KEY[key], value) != value:
                return "max_tokens and max_new_tokens differ: drop one."
        elif key in _STRING_KEYS:
            if not all(isinstance(item, str) and item for item in items):
                return f"{key} must be a text or a list of texts, none of them empty."
            self.stop_strings.extend(items)
        elif key in _TOKEN_KEYS:
            if not all(type(item) is int and item >= 0 for item in items):
                return f"{key} must be a token id or a list of them."
            self.stop_token_ids.extend(items)
        elif key in _FIXED_VALUES:
            if value != _FIXED_VALUES[key]:
                return f"{key} is always {_FIXED_VALUES[key]} here: drop it."
        elif key not in _SPEED_AND_PADDING_KEYS:
            nearest = get_close_matches(str(key), _SHARED_KEYS, n=1, cutoff=0.8)
            advice = f"Did you mean {nearest[0]}?" if nearest else f"They share: {', '.join(_SHARED_KEYS)}."
            return f"{key!r} is not a setting that all Rollouts have. {advice}"
        return None
