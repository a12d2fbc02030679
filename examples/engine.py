"""A Rollout from outside the library: a second copy of a dense model, which samples one token at a time.

python -m rollout.conformance examples.engine:SecondCopy --model FOLDER
python -m algos.grpo --rollout examples.engine:SecondCopy ...
"""

import copy

import torch
import transformers

from rollout import Completion, Request, Rollout, Sampling, Setup


class SecondCopy(Rollout):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = copy.deepcopy(setup.config)
        self.model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()

    def sync(self) -> None:
        weights = self.model.state_dict()
        for name, value in self.setup.sharder.stream():
            weights[name].copy_(value)

    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        return [[self.complete(request, seed, sampling) for seed in request.seeds] for request in requests]

    @torch.no_grad()
    def complete(self, request: Request, seed: int | None, sampling: Sampling) -> Completion:
        filters = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
                transformers.TemperatureLogitsWarper(float(sampling.temperature)),
                transformers.MinPLogitsWarper(sampling.min_p),
                transformers.TopKLogitsWarper(1 if seed is None else sampling.top_k or self.model.config.vocab_size),
                transformers.TopPLogitsWarper(sampling.top_p),
            ]
        )
        generator = torch.Generator().manual_seed(seed or 0)
        ids = []
        logps = []
        finished = False
        while len(ids) < request.max_tokens and not finished:
            text = torch.tensor([request.prompt_ids + ids])
            logits = self.model(text).logits[:, -1]
            probabilities = filters(text, logits.clone()).softmax(-1)
            token = int(probabilities.multinomial(1, generator=generator))
            unfiltered_logps = (logits[0] / sampling.temperature).log_softmax(-1)
            ids.append(token)
            logps.append(float(unfiltered_logps[token]))
            finished = token in self.setup.end_tokens
        return Completion(ids, finished=finished, sampling_logps=logps)
