"""Making the model's generation config stop where the chat template ends a turn."""

from __future__ import annotations

import logging
from typing import Any

from algos.base.sampling_algorithm import generation_settings_of
from algos.setup.preflight import Run
from rollout import Encoder

log = logging.getLogger("policy_zoo")


def declare_stop_tokens(run: Run, lm: Any, encoder: Encoder) -> frozenset[int]:
    """Add the stop tokens of `encoder` to the generation config of `lm`, which is saved, and return all that it has.

    A base model's config often names only its EOS, so the model would sample on past the end of its turn. The result
    also has the stop tokens of `--generation_kwargs`, which hold for this run alone.
    """
    for_this_run = generation_settings_of(run.algorithm).stop_token_ids
    declared = lm.generation_config.eos_token_id
    declared = list(declared) if isinstance(declared, list | tuple) else [declared]
    declared = [token for token in declared if token is not None]
    missing = sorted(encoder.stop_ids.difference(declared))
    if not missing:
        return frozenset(declared + for_this_run)

    lm.generation_config.eos_token_id = declared + missing
    names = ", ".join(encoder.tokenizer.convert_ids_to_tokens(missing))
    saved_too = ", and so will the saved model" if run.algorithm.trains else ""
    log.info("The model's generation config does not stop at %s. This run does%s.", names, saved_too)

    checkpoint = run.directory.resume_from
    samples_change = run.algorithm.max_completion_length > 0 and missing != [encoder.tokenizer.eos_token_id]
    if checkpoint and checkpoint.format_version == 1 and samples_change:
        log.warning(
            "%s was written by an earlier release, whose samples went on past the end of the turn. "
            "The run goes on with the corrected tokens, and so differently than it would have.",
            checkpoint.folder,
        )
    return frozenset(declared + missing + for_this_run)
