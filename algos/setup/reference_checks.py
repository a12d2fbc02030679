"""Refusing a reference model that cannot score the policy's tokens, before any weights are loaded."""

from __future__ import annotations

import warnings
from typing import Any

from algos.base.algorithm import Algorithm
from algos.data.splits import DatasetSplits
from algos.setup.extra_model_checks import require_same_tokens
from algos.trainer.options import ReferenceOptions
from sharding import UserError


def check_reference(algorithm: Algorithm, options: ReferenceOptions, data: DatasetSplits, policy_config: Any) -> None:
    """Check the reference's flags, and the vocabulary and context length of a `--ref_model`."""
    if not algorithm.needs_reference:
        if options.ref_model is not None or options.sync_ref_model:
            reason = f"as {type(algorithm).__name__} uses no reference" if algorithm.beta else "with --beta 0"
            warnings.warn(f"--ref_model and --sync_ref_model have no effect {reason}.", stacklevel=4)
        return
    if options.sync_ref_model and algorithm.precompute_ref_log_probs:
        raise UserError("--sync_ref_model moves the reference, which --precompute_ref_log_probs frees. Drop one.")
    if options.ref_model is not None:
        require_same_tokens(options.ref_model, "--ref_model", algorithm, data, policy_config)
