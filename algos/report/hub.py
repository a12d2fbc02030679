"""The model card, and `--push_to_hub`."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCardData

from algos.base.callback import Callback
from algos.config.settings import Settings
from algos.files.disk import is_own, replace_own_file
from algos.report.record import Record
from algos.report.summary import changes
from sharding import RunError, UserError
from sharding.errors import first_line

log = logging.getLogger("policy_zoo")

MARK = "<!-- Written by policy-zoo. Remove this line to keep a later run from replacing the card. -->"
_SETTINGS = ("prompts_per_step", "learning_rate", "lr_scheduler_type", "optim", "seed")


def _hub_id(name: Any) -> str | None:
    """A path on this machine would mean nothing to a reader, and is not for one to see."""
    is_id = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not Path(name).exists()
    return name if is_id else None


class Card(Callback):
    """README.md beside the model, unless the user has their own there. `flags` are the algorithm's."""

    def __init__(self, flags: Sequence[str]) -> None:
        self.flags = flags

    def on_end(self, output_dir: Path) -> None:
        record, is_adapter = Record.open(output_dir), (output_dir / "adapter_config.json").exists()
        config, algorithm = record.config, record.config["algorithm"]
        base, data = _hub_id(config["model_name_or_path"]), _hub_id(config["dataset_name"])
        steps = record.best["step"] if record.best else len(record.steps)
        shown = [name for name in (*self.flags, *_SETTINGS) if "/" not in str(config[name])]  # no paths
        header = ModelCardData(
            base_model=base,
            datasets=[data] if data else None,
            library_name="peft" if is_adapter else "transformers",
            pipeline_tag="text-generation",
            tags=["policy-zoo", algorithm.lower()],
        )
        lines = [
            f"---\n{header.to_yaml()}\n---\n{MARK}\n",
            f"# {'An adapter' if is_adapter else 'A model'} trained with `{algorithm}`\n",
            f"policy-zoo trained it from {f'`{base}`' if base else 'a local model'} on "
            f"{f'`{data}`' if data else 'local data'}, for {steps} steps.\n",
            *(f"- {change}" for change in changes(record)),
            "\n## Settings\n",
            *(f"    {name}: {json.dumps(config[name])}" for name in shown),  # as code, so as text
        ]
        try:
            replace_own_file(output_dir / "README.md", "\n".join(lines) + "\n", MARK)
        except OSError as error:
            log.warning("No model card was written: %s.", error)


def make_repository(settings: Settings, folder: Path) -> str:
    """Before the training, so that a missing login shows then and not after. Returns its id."""
    name, client = settings.hub_model_id or folder.absolute().name, HfApi()
    try:
        repository = client.create_repo(name, private=settings.hub_private_repo, exist_ok=True).repo_id
        is_exposed = settings.hub_private_repo and not client.repo_info(repository).private
    except Exception as error:
        remedy = "Log in with `hf auth login` or HF_TOKEN, and check --hub_model_id."
        raise UserError(f"Cannot make {name} on the Hub: {first_line(error)} {remedy}") from error
    if is_exposed:
        raise UserError(f"{repository} exists and is public. Make it private, or give another --hub_model_id.")
    return repository


def push(repository: str, folder: Path, files: list[str]) -> None:
    """The model's `files` and our card. Logs and checkpoints stay here, as they hold the training data."""
    files = files + ["README.md"] * is_own(folder / "README.md", MARK)
    try:
        HfApi().upload_folder(repo_id=repository, folder_path=folder, allow_patterns=files)
    except Exception as error:
        remedy = f"The model is whole in {folder}: send its files with `hf upload`."
        raise RunError(f"Cannot push to {repository}: {first_line(error)} {remedy}") from error
    log.info("The model is on the Hub as %s.", repository)
