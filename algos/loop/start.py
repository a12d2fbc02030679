"""Setting a run up. Whatever can be checked without the weights is checked first."""

from __future__ import annotations

import gc
import logging
import math
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from algos.base.algorithm import Algorithm
from algos.config.file import write_config
from algos.config.settings import Settings
from algos.loop.data import load_data
from algos.loop.learner import Learner
from algos.loop.outputs import CONFIG, Outputs, default_folder
from algos.loop.schedule import Schedule
from algos.loop.step import Stack
from algos.loop.terminal import terminal
from algos.loop.training import Training
from rewards import Scorer
from rollout import Rollout
from rollout.builtin.engine import TorchRollout
from rollout.data.encoder import Encoder, end_tokens
from rollout.logprobs.choice import choose_path
from sharding import UserError
from sharding.base import make_sharder
from sharding.loading import load_config, load_tokenizer

log = logging.getLogger("policy_zoo")


def run(algorithm: Algorithm, settings: Settings) -> tuple[list[dict[str, Any]], Path]:
    """Train, and return the metrics and the output folder."""
    with terminal(), ExitStack() as cleanup:
        source = settings.model_name_or_path
        config = load_config(source)
        folder = settings.output_dir or default_folder(type(algorithm).__name__)
        sources = [source if isinstance(source, str) else source.name_or_path, config.name_or_path]
        outputs = Outputs(Path(folder).expanduser(), settings.overwrite_output_dir, sources)
        sharder = cleanup.enter_context(closing(make_sharder(settings.sharder_options())))
        scorer = cleanup.enter_context(closing(Scorer(settings.reward_funcs, settings.reward_weights)))
        if settings.router_aux_loss_coef and not hasattr(config.get_text_config(), "output_router_logits"):
            raise UserError(f"A {config.model_type} model has no router loss. Drop --router_aux_loss_coef.")
        tokenizer = load_tokenizer(settings.tokenizer_name_or_path, source)
        data = load_data(algorithm, settings, Encoder(tokenizer, settings.prompt_format), scorer, config)
        prompts = _prompts_per_step(algorithm, settings, sharder.world_size)
        schedule = Schedule(settings, len(data.train), prompts, algorithm.num_iterations)

        sharder.load_policy(source)
        policy, budget = sharder.policy, settings.max_tokens_per_microbatch
        rows = data.train + data.held_out
        highest = max(max(ids) for row in rows for ids in (row.prompt_ids, *(c.ids for c in row.completions)))
        if highest >= policy.lm.config.get_text_config().vocab_size:
            raise UserError(f"The model has no token {highest}, which the tokenizer gave. Use the model's tokenizer.")
        path = cleanup.enter_context(
            choose_path(policy, data.longest, settings.logprob_path, bool(settings.router_aux_loss_coef))
        )
        learner = Learner(algorithm, settings, sharder, path)
        if algorithm.precompute_ref_log_probs:
            microbatches = learner.microbatches(rows)
            learner.precompute_reference(tqdm(microbatches, "Reference log-probs", disable=settings.disable_tqdm))
            gc.collect()  # a model's modules can refer to each other

        @cache
        def rollout() -> Rollout:
            return TorchRollout(policy, end_tokens(tokenizer, policy.lm), settings.max_sequences_in_flight, budget)

        outputs.begin()
        stored = replace(
            settings,
            output_dir=folder,
            overwrite_output_dir=False,  # or repeating a run would destroy one
            prompts_per_step=prompts,  # in rows, so that the file gives the same run on any number of ranks
            per_device_train_batch_size=None,
            gradient_accumulation_steps=None,
        )
        write_config(outputs.folder / CONFIG, algorithm, stored)
        Training(Stack(data, learner, rollout, scorer, settings.seed), settings, schedule, outputs).run()
        return outputs.metrics, outputs.folder


def _prompts_per_step(algorithm: Algorithm, settings: Settings, ranks: int) -> int:
    if not (settings.per_device_train_batch_size or settings.gradient_accumulation_steps):
        return settings.prompts_per_step or 8
    size, accumulation = settings.per_device_train_batch_size or 8, settings.gradient_accumulation_steps or 1
    prompts = math.ceil(size * accumulation * ranks / algorithm.num_generations)
    log.info(
        "A batch size of %d with %d accumulation steps on %d rank(s) is --prompts_per_step %d.",
        *(size, accumulation, ranks, prompts),
    )
    return prompts
