"""Encoding a row for multi-turn episodes: it offers the tools, and an environment may stand in for its prompt."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import fields
from datetime import date, time, timedelta
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

from rollout.envs.environments import Environments
from rollout.groups import Group, Text
from rollout.text.encoder import Encoder
from rollout.text.messages import SYSTEM_ROLES
from rollout.text.rows import Row
from sharding import UserError

# The room that is kept for what `reset` returns, unless --max_prompt_length says how long a prompt may get.
FIRST_OBSERVATION_TOKENS = 2048


class _EnvironmentRow(Row):
    """A row that needs no question, as `reset` can ask it. In its place it has an empty user turn."""

    def _question(self) -> Text:
        column = self.layout.prompt
        value = self.get(column) if column else None
        if column is None or value in (None, "", []):
            return [{"role": "user", "content": ""}]
        prompt = self.text(column)
        if isinstance(prompt, str) or any(turn["role"] == "user" and turn["content"].strip() for turn in prompt):
            return super()._question()
        return [*prompt, {"role": "user", "content": ""}] if prompt[-1]["role"] in SYSTEM_ROLES else prompt


def encode_for_episodes(
    row: Row, encoder: Encoder, environments: Environments, encode: Callable[[Row, Encoder], list[Group]]
) -> list[Group]:
    """The groups that `encode` makes of `row`, each with its `chat`.

    Args:
        row: A row of the data set.
        encoder: The run's.
        environments: They say which tools the row's prompt offers.
        encode: The algorithm's way to make groups.
    """
    spec = environments.spec_for(row.columns, row.where)
    encoder = encoder.with_tools(spec.schemas).for_row(row)
    if spec.factory is not None:
        row = _EnvironmentRow(**{item.name: getattr(row, item.name) for item in fields(row)})
    groups = encode(row, encoder)
    for group in groups:
        if not group.prompt or encoder.prompt(group.prompt) != group.prompt_ids:
            raise UserError(
                "An episode goes on from its prompt's messages, and the algorithm's `encode` gave other tokens than "
                "theirs. Have it return Group(encoder.prompt(prompt), prompt=prompt, columns=row.columns)."
            )
        group.chat = encoder.chat_context(group.prompt)
        if spec.factory is not None and group.prompt_hash is None:
            group.prompt_hash = _task_hash(group)
    return groups


def _task_hash(group: Group) -> int:
    """Rows with one prompt are different tasks if `reset` gets other columns, so they can be held out separately."""
    text = json.dumps([group.prompt_ids, group.columns], skipkeys=True, default=_as_json)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def _as_json(value: Any) -> Any:
    """It has to be the same in every rank, which the `repr` of just any object is not."""
    if isinstance(value, bytes | Number | date | time | timedelta | PurePath | UUID):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
