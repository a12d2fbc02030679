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
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import disable_progress_bar

from rollout.engines.registry import ROLLOUTS, find_rollout
from rollout.expected_samples import (
    TOLERANCE,
    are_drawn_from,
    expected_probs,
    logprob_error,
    require,
    require_possible_tokens,
    require_proper_end,
    require_same,
    texts_so_far,
)
from rollout.groups import Completion
from rollout.interface import Request, Rollout, Sampling, Setup, sample_seed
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

_FILTERED_SAMPLINGS = (
    Sampling(temperature=2, top_k=3),
    Sampling(temperature=0.7, top_p=0.3),
    Sampling(min_p=0.4),
    Sampling(repetition_penalty=5, temperature=1.5, min_p=0.2, top_k=20, top_p=0.6),
)
_TURN_SAMPLING = Sampling(repetition_penalty=1.5)

_Sample = tuple[list[int], Completion]  # a prompt's ids, and one completion of it


class _ConformanceChecks:
    """The checks of one Rollout. Each `check_` method returns a description of what has passed.

    Without `has_seeds`, only greedy samples are compared with each other. All are still compared with the policy.
    """

    def __init__(self, manager: TurnCheckingManager, setup: Setup, has_seeds: bool) -> None:
        self._manager = manager
        self._has_seeds = has_seeds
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
            require(change > 20 * TOLERANCE, "The check's update hardly changes this model. Give another.")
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
        distinct = {tuple(ids) for group in full_batch for ids in group}
        require(len(distinct) > 6, "Different seeds give the same samples.")
        if not self._has_seeds:
            return "but not seeds, which were left out"
        other_batch = sampled_ids(requests[:0:-1])  # in reverse, and without the first
        require(other_batch == full_batch[:0:-1], "A sample depends on what else is sampled with it, or on no seed.")
        return "seeds"

    def check_groups(self, sampling: Sampling) -> str:
        """Check that `generate_groups` hands over each group once, whole, and as `generate` gives it."""
        requests = self._requests(seeds_per_prompt=1)
        handed_over = self._manager.call_generate_groups(requests, sampling)
        returned = self._manager.call_generate(requests, sampling)
        for request, found, expected in zip(requests, handed_over, returned, strict=True):
            require(len(found) == len(request.seeds), "`generate_groups` hands over a group that is not whole.")
            for seed, one, other in zip(request.seeds, found, expected, strict=True):
                if self._is_repeatable(seed):
                    require_same(one, other, "A group from `generate_groups`")
                else:
                    self._check_sample(request, seed, other, sampling)
        return "groups"

    def check_turns(self, sampling: Sampling) -> str:
        """Check the turns of episodes, before and after an update."""
        requests = self._requests(seeds_per_prompt=2)
        self._check_episodes(requests, sampling)
        self._perturb_weights()
        self._check_episodes(requests[:1], sampling)
        return "episodes"

    def check_sampling_settings(self, samplings: Sequence[Sampling]) -> str:
        """Check that the first token has the right distribution under top-k, top-p, min-p and a repetition penalty."""
        prompt = self._prompts[-1]
        request = Request(prompt, [sample_seed(1, 0, 0, index) for index in range(300)], max_tokens=1)
        max_z_score = 4 if self._has_seeds else 5  # without seeds, each run is another chance of a false alarm
        for sampling in samplings:
            self._sample_and_check(sampling)
            tokens = [completion.ids[0] for completion in self._manager.generate([request], sampling)[0]]
            probs = expected_probs(self._logits(prompt, [0])[0], prompt, sampling)
            require(are_drawn_from(tokens, probs, max_z_score), f"Tokens are not drawn as in {sampling}.")
        return "sampling settings"

    def check_stop_strings(self, tokenizer: Any) -> str:
        """Check that a sample with stop strings is the start of the same sample without, up to the first of them."""
        if self._has_seeds:
            requests = [replace(request, max_tokens=24) for request in self._requests(seeds_per_prompt=4)]
        else:
            requests = [Request(self._prompts[0][:length], [None], max_tokens=24) for length in range(2, 17)]
        whole = list(chain.from_iterable(self._manager.generate(requests, Sampling())))
        texts = [texts_so_far(tokenizer, completion.ids) for completion in whole]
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
            require(completion.ids == original.ids[:end], f"A sample does not end at the first of {strings}.")
            require(len(completion.sampling_logps) == len(completion.ids), "A stopped sample lacks log-probs.")
            require(completion.finished == bool(end or original.finished), "A stopped sample is not `finished`.")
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

    def _is_repeatable(self, seed: int | None) -> bool:
        return self._has_seeds or seed is None

    def _check_episodes(self, requests: list[Request], sampling: Sampling) -> None:
        """A turn has to be what `generate` gives for its prompt, history and seed."""
        turns = self._manager.play_episodes(requests, sampling)
        generated = self._manager.generate([request for request, _ in turns], sampling)
        for (request, found), [expected] in zip(turns, generated, strict=True):
            [seed] = request.seeds
            if self._is_repeatable(seed):
                require_same(found, expected, "A turn")
            else:
                self._check_sample(request, seed, found, sampling)

    def _sample_and_check(self, sampling: Sampling) -> tuple[list[_Sample], float]:
        """Sample, and check each completion. Returns those that are not greedy, and the largest log-prob error."""
        requests = self._requests(seeds_per_prompt=2)
        results = self._manager.generate(requests, sampling)
        samples = []
        max_error = 0.0
        for request, completions in zip(requests, results, strict=True):
            for seed, completion in zip(request.seeds, completions, strict=True):
                max_error = max(max_error, self._check_sample(request, seed, completion, sampling))
                if seed is not None:
                    samples.append((request.prompt_ids, completion))
        return samples, max_error

    def _check_sample(self, request: Request, seed: int | None, completion: Completion, sampling: Sampling) -> float:
        """Check a completion against the policy. Returns its largest log-prob error, or 0 if it is greedy."""
        require_proper_end(completion, request.max_tokens, self._end_tokens)
        logits = self._logits(request.prompt_ids, completion.ids)
        if seed is None:
            require_possible_tokens(request.prompt_ids, completion.ids, logits, replace(sampling, top_k=1))
            return 0.0
        require_possible_tokens(request.prompt_ids, completion.ids, logits, sampling)
        error = logprob_error(completion, logits, sampling)
        require(error < TOLERANCE, f"Log-probs are off by {error:.2g}: are the weights stale?")
        return error


def _check_stop_strings(checks: _ConformanceChecks, model: str) -> str:
    try:
        tokenizer = load_tokenizer(None, model)
        StopStrings(["."], tokenizer)
    except UserError:
        return "but not stop strings, as the model has no tokenizer.json"
    return checks.check_stop_strings(tokenizer)


def _refusal(rollout_class: type[Rollout], setup: Setup, sampling: Sampling) -> str:
    """Why the Rollout refuses `sampling`, or nothing. It may refuse a setting, but never apply it differently."""
    try:
        rollout_class.check(replace(setup, sampling=sampling))
    except UserError as error:
        return f"; but not {sampling}, which it refuses: {error}"
    return ""


def check(
    name: str,
    model: str,
    options: RolloutOptions | None = None,
    sharding: str = "auto",
    sharder_options: SharderOptions | None = None,
    filters: bool = True,
    logprob_path: str = "auto",
    seeds: bool = True,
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
        seeds: Whether to check that a seed fixes its sample. If not, the descriptions say so.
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
        samplings = (*_FILTERED_SAMPLINGS, _TURN_SAMPLING) if filters else ()
        refusals = {sampling: _refusal(rollout_class, setup, sampling) for sampling in samplings}
        accepted = [sampling for sampling in samplings if not refusals[sampling]]
        sharder.load_policy(model)
        # As in training, this sets the policy's attention implementation, by which a decoder is chosen.
        cleanup.enter_context(
            choose_logprob_path(sharder.policy, setup.longest, logprob_path, fast_kernels=sharder_options.fast_kernels)
        )
        manager = cleanup.enter_context(TurnCheckingManager(rollout_class, setup))

        checks = _ConformanceChecks(manager, setup, seeds)
        yield checks.check_weight_updates(Sampling(temperature=0.7))
        seeds_passed = checks.check_seeds(Sampling())
        groups_passed = checks.check_groups(Sampling())
        turns_passed = checks.check_turns(_TURN_SAMPLING if _TURN_SAMPLING in accepted else Sampling())
        yield f"{groups_passed}, {turns_passed}, {seeds_passed}"
        if filters:
            settings_passed = checks.check_sampling_settings([one for one in _FILTERED_SAMPLINGS if one in accepted])
            yield f"{settings_passed}, {_check_stop_strings(checks, model)}{''.join(refusals.values())}"


def main() -> None:
    """Run the checks on the Rollout that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--model", required=True)
    parser.add_argument("--sharding", default="auto")
    parser.add_argument("--use_peft", action="store_true")
    parser.add_argument("--logprob_path", default="auto", choices=["auto", "packed", "plain"])
    parser.add_argument("--vllm_server_base_url", "--server_urls")
    parser.add_argument("--skip_seeds", action="store_true", help="for an engine that ignores seeds")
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
            seeds=not arguments.skip_seeds,
        ):
            print(f"Passed: {description}", flush=True)
    except (UserError, RunError) as error:
        sys.exit(report_error(error))


if __name__ == "__main__":
    main()
