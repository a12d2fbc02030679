"""`--push_to_hub`."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from algos.outputs.atomic_writes import is_own
from algos.report.model_card import CARD_MARK
from algos.report.options import ReportOptions
from sharding import RunError, UserError, explain_hub_outage, first_line

log = logging.getLogger("policy_zoo")


def make_repository(options: ReportOptions, folder: Path) -> str:
    """Create the repository and return its id. This comes before training, so that a missing login shows at once."""
    name = options.hub_model_id or folder.absolute().name
    client = HfApi(token=options.token)
    with _explain_refusal(name):
        repository = client.create_repo(name, private=options.hub_private_repo, exist_ok=True).repo_id
        _require_privacy(client, repository, options)
        if options.hub_revision and not options.hub_revision.startswith("refs/"):  # which names a pull request
            client.create_branch(repository, branch=options.hub_revision, exist_ok=True)
    return repository


def check_access(options: ReportOptions, folder: Path) -> None:
    """What `--check` does in place of `make_repository`: it asks who is logged in, and creates nothing."""
    name = options.hub_model_id or folder.absolute().name
    client = HfApi(token=options.token)
    with _explain_refusal(name):
        user = client.whoami()["name"]
        repository = name if "/" in name else f"{user}/{name}"
        if client.repo_exists(repository):
            _require_privacy(client, repository, options)


def _require_privacy(client: HfApi, repository: str, options: ReportOptions) -> None:
    if options.hub_private_repo and not client.repo_info(repository).private:
        raise UserError(f"{repository} exists and is public. Make it private, or give another --hub_model_id.")


@contextmanager
def _explain_refusal(name: str) -> Iterator[None]:
    try:
        with explain_hub_outage(f"Cannot make {name} on the Hub", "Or train without --push_to_hub."):
            yield
    except (RunError, UserError):
        raise
    except Exception as error:
        remedy = "Log in with `hf auth login` or HF_TOKEN, and check --hub_model_id."
        raise UserError(f"Cannot make {name} on the Hub: {first_line(error)} {remedy}") from error


def push(repository: str, folder: Path, model_files: list[str], options: ReportOptions) -> None:
    """Upload the `model_files` and our card. Logs and checkpoints stay here, as they hold the training data."""
    files = list(model_files)
    if is_own(folder / "README.md", CARD_MARK):
        files.append("README.md")
    remedy = f"The model is saved in {folder}: send its files with `hf upload`."
    try:
        with explain_hub_outage(f"Cannot push to {repository}", remedy):
            HfApi(token=options.token).upload_folder(
                repo_id=repository, folder_path=folder, allow_patterns=files, revision=options.hub_revision
            )
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"Cannot push to {repository}: {first_line(error)} {remedy}") from error
    log.info("The model is on the Hub as %s.", repository)
