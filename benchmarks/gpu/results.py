"""results.json: the card, and what became of each piece of the check."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.gpu.card import Card
from benchmarks.speed.workloads import Row

DONE = "done"
FAILED = "failed"
NOT_RUN = "not run"


class Results:
    """Keeps the pieces of earlier runs on the same card and libraries, so that a run can add what they lack."""

    def __init__(self, folder: Path, card: Card) -> None:
        self.path = folder / "results.json"
        self.card = card
        self.pieces: dict[str, Row] = {}
        if self.path.is_file():
            earlier = json.loads(self.path.read_text())
            if earlier["card"]["name"] == card.name and earlier["card"]["versions"] == card.versions:
                self.pieces = earlier["pieces"]

    def record(self, name: str, piece: Row) -> None:
        """`piece` has a `status`, and either its figures or a `reason` and the `command` that runs it alone."""
        self.pieces[name] = piece
        draft = self.path.with_suffix(".tmp")  # a kill in the middle of writing leaves the last results whole
        draft.write_text(json.dumps({"card": asdict(self.card), "pieces": self.pieces}, indent=2) + "\n")
        draft.replace(self.path)

    def status(self, name: str) -> str:
        return self.pieces.get(name, {}).get("status", NOT_RUN)

    def figures(self, name: str) -> Row:
        """Empty unless the piece is done."""
        return self.pieces[name] if self.status(name) == DONE else {}
