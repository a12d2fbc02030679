"""Test a Rollout against the model's own forward pass: python -m rollout.conformance NAME --model FOLDER

NAME is what `--rollout` takes. The model needs a context length of 200 tokens, and a tiny one with random weights is
best. Its weights are changed in memory only. Under torchrun, every rank takes part.
"""

from __future__ import annotations

import argparse
import logging
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process
from transformers.utils.logging import disable_progress_bar

from rollout.engines.registry import ROLLOUTS, find_rollout
from rollout.groups import Completion
from rollout.interface import Request, Sampling, Setup, sample_seed
from rollout.logprobs.path_selection import choose_logprob_path
from rollout.options import RolloutOptions
from rollout.text.stop_strings import StopStrings
from rollout.turn_conformance import TurnCheckingManager
from sharding import (
    Lora,
    Ranks,
    RunError,
    SharderOptions,
    UserError,
    load_config,
    load_tokenizer,
    make_sharder,
    report_error,
)

TOLERANCE = 1e-3  # the largest error allowed in a log-prob
_FILTERED_SAMPLINGS = (
    Sampling(temperature=2, top_k=3),
    Sampling(temperature=0.7, top_p=0.3),
    Sampling(min_p=0.4),
    Sampling(repetition_penalty=5, temperature=1.5, min_p=0.2, top_k=20, top_p=0.6),
)

_Sample = tuple[list[int], Completion]  # a prompt's ids, and one completion of it


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _expected_probs(logits: Tensor, context: list[int], sampling: Sampling) -> Tensor:
    """The probabilities [vocabulary] of the token after `context`, according to transformers' logits processors."""
    processors = logits_process.LogitsProcessorList(
        [
            logits_process.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
            logits_process.TemperatureLogitsWarper(float(sampling.temperature)),
            logits_process.MinPLogitsWarper(sampling.min_p),
            logits_process.TopKLogitsWarper(sampling.top_k or len(logits)),
            logits_process.TopPLogitsWarper(sampling.top_p),
        ]
    )
    processed = processors(torch.tensor([context]), logits[None].clone())
    return processed[0].softmax(-1)


class _ConformanceChecks:
    """The checks of one Rollout. Each `check_` method returns a description of what has passed."""

    def __init__(self, manager: TurnCheckingManager, setup: Setup) -> None:
        self._manager = manager
        self._policy = setup.sharder.policy
        self._end_tokens = setup.end_tokens
        rng = random.Random(0)
        # The first two are longer than a block of vLLM's prefix cache. The prompts contain end tokens.
        self._prompts = [[rng.randrange(3, 100) for _ in range(length)] for length in (150, 135, 2)]

    def check_weight_updates(self, sampling: Sampling) -> str:
        """Check that the samples and their log-probs follow the policy as its weights change."""
        samples, max_error = self._sample_and_check(sampling)
        for _ in range(3):
            prompt, completion = samples[0]
            logps_before = self._logits(prompt, completion.ids).log_softmax(-1)
            self._perturb_weights()
            logps_after = self._logits(prompt, completion.ids).log_softmax(-1)
            change = (logps_after - logps_before).abs().mean()
            _require(change > 20 * TOLERANCE, "The check's update hardly changes this model. Give another.")
            samples, error = self._sample_and_check(sampling)
            max_error = max(max_error, error)
        return f"log-probs within {max_error:.1g} through 3 updates"

    def check_seeds(self, sampling: Sampling) -> str:
        """Check that a sample depends on its seed, and not on the rest of the batch."""

        def sampled_ids(requests: list[Request]) -> list[list[list[int]]]:
            results = self._manager.generate(requests, sampling)
            return [[completion.ids for completion in completions] for completions in results]

        requests = self._requests(seeds_per_prompt=3)
        full_batch = sampled_ids(requests)
        other_batch = sampled_ids(requests[:0:-1])  # in reverse, and without the first
        _require(other_batch == full_batch[:0:-1], "A sample depends on what else is sampled with it.")
        distinct = {tuple(ids) for group in full_batch for ids in group}
        _require(len(distinct) > 6, "Different seeds give the same samples.")
        return "seeds"

    def check_turns(self, sampling: Sampling) -> str:
        """Check the turns of episodes, before and after an update."""
        requests = self._requests(seeds_per_prompt=2)
        self._manager.check_turns(requests, sampling, TOLERANCE)
        self._perturb_weights()
        self._manager.check_turns(requests[:1], sampling, TOLERANCE)
        return "episodes"

    def check_sampling_settings(self) -> str:
        """Check that the first token has the right distribution under top-k, top-p, min-p and a repetition penalty."""
        prompt = self._prompts[-1]
        draws = 300
        for sampling in _FILTERED_SAMPLINGS:
            self._sample_and_check(sampling)
            request = Request(prompt, [sample_seed(1, 0, 0, index) for index in range(draws)], max_tokens=1)
            completions = self._manager.generate([request], sampling)[0]
            drawn = Counter(completion.ids[0] for completion in completions)

            first_logits = self._logits(prompt, [0])[0]
            expected_counts = _expected_probs(first_logits, prompt, sampling) * draws  # [vocabulary]
            counts = torch.tensor([drawn[token] for token in range(len(expected_counts))])
            z_scores = ((counts - expected_counts).abs() - 1) / expected_counts.clamp(min=1e-9).sqrt()
            drew_excluded_token = counts[expected_counts == 0].any()
            _require(z_scores.max() < 4 and not drew_excluded_token, f"Tokens are not drawn as in {sampling}.")
        return "sampling settings"

    def check_stop_strings(self, tokenizer: Any) -> str:
        """Check that a sample with stop strings is the start of the same sample without, up to the first of them."""
        requests = [replace(request, max_tokens=24) for request in self._requests(seeds_per_prompt=4)]
        whole = list(chain.from_iterable(self._manager.generate(requests, Sampling())))
        texts = [_texts_so_far(tokenizer, completion.ids) for completion in whole]
        # Taken from the samples, so that they occur. They may span tokens, or end inside one.
        candidates = [re.findall(r"[!-~]{2}", so_far[-1]) for so_far in texts]
        strings = list(dict.fromkeys(found[0] for found in candidates if found))[:6]
        if not strings:
            return "but not stop strings, as the samples hold too little text"

        self._manager.stop_at(StopStrings(strings, tokenizer))
        stopped = chain.from_iterable(self._manager.generate(requests, Sampling()))
        self._manager.stop_at(None)
        for original, so_far, completion in zip(whole, texts, stopped, strict=True):
            ends = (count for count, text in enumerate(so_far, 1) if any(string in text for string in strings))
            end = next(ends, None)
            _require(completion.ids == original.ids[:end], f"A sample does not end at the first of {strings}.")
            _require(len(completion.sampling_logps) == len(completion.ids), "A stopped sample lacks log-probs.")
            _require(completion.finished == bool(end or original.finished), "A stopped sample is not `finished`.")
        return "stop strings"

    def _requests(self, seeds_per_prompt: int) -> list[Request]:
        """For each prompt, a request for that many samples and the greedy completion."""
        requests = []
        for position, prompt in enumerate(self._prompts):
            seeds = [sample_seed(0, 0, position, index) for index in range(seeds_per_prompt)]
            requests.append(Request(prompt, [*seeds, None], max_tokens=6 + position))
        return requests

    def _logits(self, prompt: list[int], ids: list[int]) -> Tensor:
        """The policy's logits for each token of the completion `ids`: [completion tokens, vocabulary]."""
        input_ids = torch.tensor([prompt + ids[:-1]], device=self._policy.device)
        attention = self._policy.lm.config._attn_implementation
        self._policy.lm.set_attn_implementation("eager")  # so that the expected values share no code with the sampler
        with torch.no_grad():
            logits = self._policy.run(lambda lm: lm(input_ids=input_ids, use_cache=False).logits)
        self._policy.lm.set_attn_implementation(attention)
        return logits[0, -len(ids) :].cpu()

    def _perturb_weights(self) -> None:
        """Add noise to the trainable weights, in place of an optimizer step."""
        self._manager.sleep()
        for shard in self._policy.parts(trainable=True).values():
            shard.add_(torch.randn_like(shard), alpha=0.03)
        self._manager.weights_changed()

    def _sample_and_check(self, sampling: Sampling) -> tuple[list[_Sample], float]:
        """Sample, and check each completion. Returns those that are not greedy, and the largest log-prob error."""
        requests = self._requests(seeds_per_prompt=2)
        results = self._manager.generate(requests, sampling)
        samples = []
        max_error = 0.0
        for request, completions in zip(requests, results, strict=True):
            prompt = request.prompt_ids
            for seed, completion in zip(request.seeds, completions, strict=True):
                self._require_proper_end(completion, request.max_tokens)
                logits = self._logits(prompt, completion.ids)
                if seed is None:
                    _require_possible_tokens(prompt, completion.ids, logits, replace(sampling, top_k=1))
                    continue
                _require_possible_tokens(prompt, completion.ids, logits, sampling)
                error = _logprob_error(completion, logits, sampling)
                _require(error < TOLERANCE, f"Log-probs are off by {error:.2g}: are the weights stale?")
                samples.append((prompt, completion))
                max_error = max(max_error, float(error))
        return samples, max_error

    def _require_proper_end(self, completion: Completion, max_tokens: int) -> None:
        is_end = [token in self._end_tokens for token in completion.ids]
        _require(not any(is_end[:-1]), "A sample continues after an end token.")
        _require(completion.finished == is_end[-1], "`finished` does not say whether the last token is an end token.")
        _require(len(completion.ids) == max_tokens or is_end[-1], "A sample has the wrong length.")


def _texts_so_far(tokenizer: Any, ids: list[int]) -> list[str]:
    """The text after each of `ids`. It stays as it was while its last character is incomplete."""
    texts = [""]
    for count in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:count], clean_up_tokenization_spaces=False)
        texts.append(texts[-1] if text.endswith("\N{REPLACEMENT CHARACTER}") else text)
    return texts[1:]


def _check_stop_strings(checks: _ConformanceChecks, model: str) -> str:
    try:
        tokenizer = load_tokenizer(None, model)
        StopStrings(["."], tokenizer)
    except UserError:
        return "but not stop strings, as the model has no tokenizer.json"
    return checks.check_stop_strings(tokenizer)


def _require_possible_tokens(prompt: list[int], ids: list[int], logits: Tensor, sampling: Sampling) -> None:
    for index, token in enumerate(ids):
        probs = _expected_probs(logits[index], prompt + ids[:index], sampling)
        _require(probs[token] > 0, f"A token was drawn that {sampling} rules out: are the weights stale?")


def _logprob_error(completion: Completion, logits: Tensor, sampling: Sampling) -> Tensor:
    """The largest difference between the Rollout's log-probs and those from the policy's `logits`."""
    temperature = 1 if completion.untempered else sampling.temperature
    logps = (logits / temperature).log_softmax(-1)  # [completion tokens, vocabulary]
    expected = logps[range(len(completion.ids)), completion.ids]
    return (expected - torch.tensor(completion.sampling_logps)).abs().max()


def check(
    name: str,
    model: str,
    options: RolloutOptions | None = None,
    sharding: str = "auto",
    sharder_options: SharderOptions | None = None,
    filters: bool = True,
    logprob_path: str = "auto",
) -> Iterator[str]:
    """Run the checks, and yield a description of each once it has passed. A failure raises AssertionError.

    Args:
        name: The Rollout, as `--rollout` takes it.
        model: The model's folder.
        options: The Rollout's options.
        sharding: The Sharder that holds the policy, as `--sharding` takes it.
        sharder_options: That Sharder's options. The checks always run in float32.
        filters: Whether to check top-k, top-p, min-p, the repetition penalty and stop strings too.
        logprob_path: As `--logprob_path` takes it. The built-in Rollout's decoder depends on it.
    """
    options = options or RolloutOptions()
    sharder_options = replace(sharder_options or SharderOptions(seed=0), bf16=False)
    with ExitStack() as cleanup, Ranks(sharder_options.use_cpu, timeout=600) as ranks:
        sharder = make_sharder(replace(sharder_options, sharding=sharding), ranks)
        cleanup.enter_context(closing(sharder))
        rollout_class = find_rollout(replace(options, rollout=name), ranks.device)
        setup = Setup(
            sharder=sharder,
            config=load_config(model),
            options=ROLLOUTS.options_for(rollout_class, options),
            sampling=_FILTERED_SAMPLINGS[0] if filters else Sampling(temperature=0.7),
            longest=200,
            output_dir=Path(cleanup.enter_context(tempfile.TemporaryDirectory())),
            end_tokens=frozenset(range(3, 30)),
        )
        rollout_class.check(setup)
        sharder.load_policy(model)
        # As in training, this sets the policy's attention implementation, by which a decoder is chosen.
        cleanup.enter_context(
            choose_logprob_path(sharder.policy, setup.longest, logprob_path, fast_kernels=sharder_options.fast_kernels)
        )
        manager = cleanup.enter_context(TurnCheckingManager(rollout_class, setup))

        checks = _ConformanceChecks(manager, setup)
        yield checks.check_weight_updates(Sampling(temperature=0.7))
        turn_sampling = Sampling(repetition_penalty=1.5) if filters else Sampling()
        yield f"{checks.check_seeds(Sampling())}, {checks.check_turns(turn_sampling)}"
        if filters:
            yield f"{checks.check_sampling_settings()}, {_check_stop_strings(checks, model)}"


def main() -> None:
    """Run the checks on the Rollout that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--model", required=True)
    parser.add_argument("--sharding", default="auto")
    parser.add_argument("--use_peft", action="store_true")
    parser.add_argument("--logprob_path", default="auto", choices=["auto", "packed", "plain"])
    parser.add_argument("--vllm_server_base_url")
    arguments = parser.parse_args()

    disable_progress_bar()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("policy_zoo").setLevel(logging.INFO)  # which names the decoder, as in training
    options = RolloutOptions(vllm_server_base_url=arguments.vllm_server_base_url)
    sharder_options = SharderOptions(seed=0, lora=Lora() if arguments.use_peft else None)
    try:
        for description in check(
            arguments.name,
            arguments.model,
            options,
            arguments.sharding,
            sharder_options,
            logprob_path=arguments.logprob_path,
        ):
            print(f"Passed: {description}", flush=True)
    except (UserError, RunError) as error:
        sys.exit(report_error(error))


if __name__ == "__main__":
    main()
