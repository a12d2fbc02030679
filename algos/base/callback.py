"""The Callback interface."""

from __future__ import annotations

from pathlib import Path
from typing import Any


class Callback:
    """Hooks into a run. Override any of them, and give it to `train(callbacks=[...])`. Only rank 0 calls them.

    If it defines `state_dict()` and `load_state_dict(state)`, checkpoints hold that state. A run that it stops early
    leaves a checkpoint.
    """

    def on_step(self, metrics: dict[str, Any]) -> bool | None:
        """Called after each optimizer step, with its `metrics` as logged. Return True to make this step the last."""

    def on_evaluate(self, metrics: dict[str, Any]) -> bool | None:
        """Called after each evaluation, with its `metrics` as logged. Return True to train no further."""

    def on_save(self, checkpoint: Path) -> None:
        """Called once the folder `checkpoint` is completely written."""

    def on_end(self, output_dir: Path) -> None:
        """Called after the final model is saved in `output_dir`."""
