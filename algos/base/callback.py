"""The Callback interface."""

from __future__ import annotations

from pathlib import Path
from typing import Any


class Callback:
    """Override any of these, and give it to `train(callbacks=[...])`. They are called in the first rank alone."""

    def on_step(self, metrics: dict[str, Any]) -> bool | None:
        """After each optimizer step, with its row of metrics.jsonl. Return True to make this step the last."""

    def on_evaluate(self, metrics: dict[str, Any]) -> bool | None:
        """After each evaluation, with its row. Return True to train no further."""

    def on_save(self, checkpoint: Path) -> None:
        """After a checkpoint is whole."""

    def on_end(self, output_dir: Path) -> None:
        """After the final model is saved."""
