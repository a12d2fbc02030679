"""How a checkpoint stores the batches that are in flight. The rules in `state_schema.py` apply.

Each rank writes the rows that it has sampled into `in-flight-RANK.jsonl`, and state.json says where each row's line
starts. So no rank holds another's tokens, neither at a save nor at a resume, which may have other ranks.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from algos.outputs.checkpoints.sample_schema import Json, completion_to_json, dump_keys, group_from_json, load_keys
from algos.outputs.checkpoints.trainer_state import SavedBatch, SavedRow
from rollout import Request, Sampling
from sharding import Ranks

REQUEST_KEYS = {"prompt_ids": "prompt_ids", "seeds": "seeds", "max_tokens": "max_tokens"}
SAMPLING_KEYS = {
    "repetition_penalty": "repetition_penalty",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
}


def write_batches(batches: Sequence[SavedBatch], folder: Path, ranks: Ranks) -> tuple[list[Json], list[Path]]:
    """Write this rank's rows into `folder`. Returns state.json's "in_flight", and the files that this rank has made."""
    if not batches:
        return [], []
    path = folder / f"in-flight-{ranks.rank}.jsonl"

    def write_own_rows() -> dict[tuple[int, int], Json]:
        places = {}  # by batch and row
        with path.open("wb") as file:
            for number, batch in enumerate(batches):
                for index in sorted(batch.rows):
                    places[number, index] = {"file": path.name, "offset": file.tell()}
                    file.write(json.dumps(_row_to_json(batch.rows[index]), default=float).encode() + b"\n")
        return places

    places = {key: place for of_rank in ranks.together(write_own_rows) for key, place in of_rank.items()}
    stored = [
        {
            "position": batch.position,
            "requests": [dump_keys(request, REQUEST_KEYS) for request in batch.requests],
            "sampling": dump_keys(batch.sampling, SAMPLING_KEYS),
            "rows": [places[number, index] for index in range(len(batch.requests))],
        }
        for number, batch in enumerate(batches)
    ]
    return stored, [path]


def read_batches(state: Json, folder: Path) -> list[SavedBatch]:
    """The batches of the checkpoint in `folder`, whose state.json holds `state`."""
    if "in_flight" in state:
        return [
            _batch(stored, stored["position"], _RowsOnDisk(folder, stored["rows"])) for stored in state["in_flight"]
        ]

    ahead = state["ahead"]  # format 1 has null here, or one batch with its samples and no scores
    if ahead is None:
        return []
    rows = [
        SavedRow(group_from_json({"prompt_ids": request["prompt_ids"], "completions": completions}), scores=None)
        for request, completions in zip(ahead["requests"], ahead["results"], strict=True)
    ]
    return [_batch(ahead, state["position"], dict(enumerate(rows)))]


def _batch(stored: Json, position: int, rows: Mapping[int, SavedRow]) -> SavedBatch:
    requests = [Request(**load_keys(request, REQUEST_KEYS)) for request in stored["requests"]]
    return SavedBatch(position, requests, Sampling(**load_keys(stored["sampling"], SAMPLING_KEYS)), rows)


def _row_to_json(row: SavedRow) -> Json:
    completions = [completion_to_json(completion) for completion in row.group.completions]
    return {"prompt_ids": row.group.prompt_ids, "completions": completions, "scores": row.scores}


class _RowsOnDisk(Mapping[int, SavedRow]):
    """The rows at `places` in the files of `folder`. Each is read when it is asked for."""

    def __init__(self, folder: Path, places: list[Json]) -> None:
        self._folder = folder
        self._places = places

    def __getitem__(self, index: int) -> SavedRow:
        place = self._places[index]
        with (self._folder / place["file"]).open("rb") as file:
            file.seek(place["offset"])
            stored = json.loads(file.readline())
        return SavedRow(group_from_json(stored), stored["scores"])

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self._places)
