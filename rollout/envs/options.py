"""The flags of multi-turn episodes."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharding import FlagGroup, UserError, flag
from sharding.flags import without_repeated_keys
from sharding.user_code import split_import_name

_SOURCE_FLAGS = ("environment", "environment_factory", "tools")


@dataclass(frozen=True, kw_only=True)
class EnvironmentOptions(FlagGroup):
    """Multi-turn episodes with an environment or tools. Neither is sandboxed."""

    environment: Any = flag(None, "A class with reset and step, as file.py:Class. Each episode gets an instance")
    tools: list[Any] | None = flag(None, "Functions that the model may call, each as file.py:function")
    environment_factory: Any = flag(
        None, 'As in TRL, a class whose public methods are tools, or several as JSON: {"name": "file.py:Class"}'
    )
    max_turns: int | None = flag(None, "The most assistant turns in an episode", minimum=1, maximum=10**8)
    max_tool_calling_iterations: int | None = flag(
        None, "The most turns in an episode whose tool calls are answered", minimum=0, maximum=10**8
    )
    max_turn_length: int | None = flag(
        None,
        "The most tokens in one assistant turn; by default all that the episode has left",
        minimum=1,
        maximum=10**8,
    )
    max_observation_length: int | None = flag(
        None, "Cut observations to this many tokens; by default to what fits", minimum=1, maximum=10**8
    )
    environment_timeout: float = flag(
        300.0, "Seconds for each reply of an environment or its tools; a slower episode fails", above=0, maximum=10**6
    )
    lockstep_episodes: bool = flag(
        False, "Always wait for slow replies, so that not even the sampler's rounding depends on their timing"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "environment_factory", _parsed_factories(self.environment_factory))
        if self.environment is not None and self.environment_factory is not None:
            raise UserError("--environment and --environment_factory both say what an episode runs in. Drop one.")
        if self.has_episodes:
            return
        limits = [item for item in self.flags() if item.name not in _SOURCE_FLAGS]
        given = [f"--{item.name}" for item in limits if getattr(self, item.name) != item.default]
        if given:
            warnings.warn(f"Without --environment or --tools, this has no effect: {', '.join(given)}.", stacklevel=2)

    @property
    def has_environment(self) -> bool:
        """Whether each episode has an instance of a class, which may give its prompt and its reward."""
        return self.environment is not None or self.environment_factory is not None

    @property
    def has_episodes(self) -> bool:
        """Whether samples are multi-turn."""
        return self.has_environment or bool(self.tools)

    def shares_state(self, rewards: Iterable[Any]) -> bool:
        """Whether any of these `rewards` may read the episodes' state, which a worker process does not have.

        One that was written for TRL reads `environments`, and one in the file of a class or a tool reads its globals.
        """
        if self.environment_factory is not None:
            return True
        return bool(_files_of(rewards) & _files_of([self.environment, *(self.tools or [])]))


def _files_of(sources: Iterable[Any]) -> set[Path]:
    """The files, or else the modules, of those `sources` that are given by name."""
    names = [source for source in sources if isinstance(source, str)]
    places = [split_import_name(name)[0] for name in names]
    return {Path(place).expanduser().resolve() for place in places if place}


def _parsed_factories(value: Any) -> Any:
    """`value`, or a dict if it has several factories."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value, object_pairs_hook=without_repeated_keys)
        except ValueError as error:
            raise UserError(f"--environment_factory is not valid JSON: {error}. Fix it.") from None
    if not isinstance(value, Mapping):
        return value
    if not value or not all(isinstance(name, str) for name in value):
        raise UserError('--environment_factory needs a name for each class, as in {"game": "file.py:Game"}.')
    return dict(value)
