"""Check a Rollout against the model's own forward pass: python -m rollout.conformance NAME --model FOLDER

NAME is what `--rollout` takes. The model is changed in memory only. It needs a context of 200 tokens, and a tiny one
with random weights is best. Under torchrun, every rank takes part.
"""

from __future__ import annotations

import argparse
import random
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

from rollout.base import Request, Sampling, Setup, sample_seed
from rollout.choice import find_rollout
from rollout.groups import Completion
from rollout.options import Options
from rollout.sampler import Sampler
from sharding import RunError, UserError
from sharding.choice import make_sharder
from sharding.errors import report
from sharding.launch.ranks import Ranks
from sharding.models.loading import load_config
from sharding.options import Lora
from sharding.options import Options as SharderOptions

TOLERANCE = 1e-3
_FILTERS = (
    Sampling(temperature=2, top_k=3),
    Sampling(temperature=0.7, top_p=0.3),
    Sampling(min_p=0.4),
    Sampling(repetition_penalty=5, temperature=1.5, min_p=0.2, top_k=20, top_p=0.6),
)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _filtered(logits: Tensor, text: list[int], sampling: Sampling) -> Tensor:
    """The next token's probabilities, by transformers' own filters."""
    filters = (
        logits_process.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        logits_process.TemperatureLogitsWarper(float(sampling.temperature)),
        logits_process.MinPLogitsWarper(sampling.min_p),
        logits_process.TopKLogitsWarper(sampling.top_k or len(logits)),
        logits_process.TopPLogitsWarper(sampling.top_p),
    )
    return logits_process.LogitsProcessorList(filters)(torch.tensor([text]), logits[None].clone())[0].softmax(-1)


class _Trial:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.policy, self.ends = sampler, sampler.setup.sharder.policy, sampler.setup.end_tokens
        stream = random.Random(0)
        # Longer than a block of vLLM's prefix cache, but for the last. End tokens are among them.
        self.prompts = [[stream.randrange(3, 100) for _ in range(length)] for length in (150, 135, 2)]

    def logits(self, prompt: list[int], ids: list[int]) -> Tensor:
        """[ids, vocabulary]"""
        text = torch.tensor([prompt + ids[:-1]], device=self.policy.device)
        with torch.no_grad():
            return self.policy.run(lambda lm: lm(input_ids=text, use_cache=False).logits)[0, -len(ids) :].cpu()

    def requests(self, count: int = 2) -> list[Request]:
        return [
            Request(prompt, [*(sample_seed(0, 0, row, index) for index in range(count)), None], 6 + row)
            for row, prompt in enumerate(self.prompts)
        ]

    def sample(self, sampling: Sampling) -> tuple[list[tuple[list[int], Completion]], float]:
        """Checked samples with their prompts, and the largest error in a log-prob."""
        requests, samples, worst = self.requests(), [], 0.0
        for request, completions in zip(requests, self.sampler.generate(requests, sampling), strict=True):
            for seed, completion in zip(request.seeds, completions, strict=True):
                prompt, ids = request.prompt_ids, completion.ids
                ended = [token in self.ends for token in ids]
                _require(not any(ended[:-1]), "A sample goes on after an end token.")
                _require(completion.finished == ended[-1], "`finished` does not say whether the last token is an end.")
                _require(len(ids) == request.max_tokens or ended[-1], "A sample has the wrong length.")
                logits = self.logits(prompt, ids)
                for index, token in enumerate(ids):
                    rule = replace(sampling, top_k=1) if seed is None else sampling
                    allowed = _filtered(logits[index], prompt + ids[:index], rule)[token] > 0
                    _require(allowed, f"A token was drawn that {rule} rules out: are the weights stale?")
                if seed is not None:
                    logps = (logits / (1 if completion.untempered else sampling.temperature)).log_softmax(-1)
                    error = (logps[range(len(ids)), ids] - torch.tensor(completion.sampling_logps)).abs().max()
                    _require(error < TOLERANCE, f"Log-probs are off by {error:.2g}: are the weights stale?")
                    samples.append((prompt, completion))
                    worst = max(worst, float(error))
        return samples, worst

    def updates(self, sampling: Sampling) -> str:
        samples, worst = self.sample(sampling)
        for _ in range(3):
            before = [self.logits(prompt, sample.ids).log_softmax(-1) for prompt, sample in samples[:1]]
            self.sampler.rest()
            for part in self.policy.parts(trainable=True).values():
                part.add_(torch.randn_like(part), alpha=0.03)
            self.sampler.behind = True
            change = (self.logits(samples[0][0], samples[0][1].ids).log_softmax(-1) - before[0]).abs().mean()
            _require(change > 20 * TOLERANCE, "The check's update hardly changes this model. Give another.")
            samples, error = self.sample(sampling)
            worst = max(worst, error)
        return f"log-probs within {worst:.1g} through 3 updates"

    def seeds(self, sampling: Sampling) -> str:
        def ids(requests: list[Request]) -> list[list[list[int]]]:
            return [[sample.ids for sample in group] for group in self.sampler.generate(requests, sampling)]

        first = ids(self.requests(3))
        _require(ids(self.requests(3)[:0:-1]) == first[:0:-1], "A sample depends on what else is sampled with it.")
        _require(len(set(map(tuple, chain.from_iterable(first)))) > 6, "Different seeds give the same samples.")
        return "seeds"

    def filters(self) -> str:
        prompt, count = self.prompts[-1], 300
        for sampling in _FILTERS:
            self.sample(sampling)
            request = Request(prompt, [sample_seed(1, 0, 0, index) for index in range(count)], 1)
            drawn = Counter(sample.ids[0] for sample in self.sampler.generate([request], sampling)[0])
            expected = _filtered(self.logits(prompt, [0])[0], prompt, sampling) * count
            found = torch.tensor([drawn[token] for token in range(len(expected))])
            surprise = ((found - expected).abs() - 1) / expected.clamp(min=1e-9).sqrt()
            _require(surprise.max() < 4 and not found[expected == 0].any(), f"Tokens are not drawn as in {sampling}.")
        return "sampling settings"


def check(
    name: str,
    model: str,
    options: Options | None = None,
    sharding: str = "auto",
    sharder_options: SharderOptions | None = None,
    filters: bool = True,
) -> Iterator[str]:
    """Each check's name, once it has passed. A wrong result raises AssertionError."""
    options, sharder_options = options or Options(), replace(sharder_options or SharderOptions(), bf16=False)
    with ExitStack() as cleanup, Ranks(sharder_options.use_cpu, timeout=600) as ranks:
        sharder = cleanup.enter_context(closing(make_sharder(sharding, sharder_options, ranks)))
        kind = find_rollout(name, options, ranks.device)
        setup = Setup(
            sharder=sharder,
            config=load_config(model),
            options=options,
            sampling=_FILTERS[0] if filters else Sampling(temperature=0.7),
            longest=200,
            output_dir=Path(cleanup.enter_context(tempfile.TemporaryDirectory())),
            end_tokens=frozenset(range(3, 30)),
        )
        kind.check(setup)
        sharder.load_policy(model)
        trial = _Trial(cleanup.enter_context(closing(Sampler(kind, setup))))
        yield trial.updates(Sampling(temperature=0.7))
        yield trial.seeds(Sampling())
        if filters:
            yield trial.filters()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--model", required=True)
    parser.add_argument("--sharding", default="auto")
    parser.add_argument("--use_peft", action="store_true")
    parser.add_argument("--vllm_server_base_url")
    given: Any = parser.parse_args()
    disable_progress_bar()
    options = Options(vllm_server_base_url=given.vllm_server_base_url)
    sharder_options = SharderOptions(lora=Lora() if given.use_peft else None)
    try:
        for line in check(given.name, given.model, options, given.sharding, sharder_options):
            print(f"Passed: {line}", flush=True)
    except (UserError, RunError) as error:
        sys.exit(report(error))


if __name__ == "__main__":
    main()
