"""A training loop of your own: REINFORCE with a KL penalty, which teaches a model to answer briefly.

python examples/own_loop.py MODEL OUTPUT_DIR
torchrun --nproc-per-node 2 examples/own_loop.py MODEL OUTPUT_DIR zero3    # or fsdp2
"""

import sys
from pathlib import Path
from statistics import mean

import torch

from rewards import RewardInput, Scorer
from rollout import Encoder, Group, Request, Sampling, choose_logprob_path, make_microbatches, make_rollout, sample_seed
from sharding import Ranks, SharderOptions, load_tokenizer, make_sharder, upload

MAX_TOKENS = 24


def collect(step, encoder, rollout, scorer):
    """Two prompts with four scored samples each. Every rank gets all of them."""
    groups = []
    for row in (2 * step, 2 * step + 1):
        prompt = f"What is {row} + 7?"
        ids = encoder.prompt(prompt)
        seeds = [sample_seed(0, step + 1, row, index) for index in range(4)]
        [samples] = rollout.generate([Request(ids, seeds, MAX_TOKENS)], Sampling())
        texts = [encoder.decode(sample.ids) for sample in samples]
        [scores] = scorer.score([RewardInput(prompt, {}, texts, [sample.ids for sample in samples])]).by_row
        for sample, score in zip(samples, scores, strict=True):
            sample.advantage = score.reward - mean(other.reward for other in scores)
        groups.append(Group(ids, samples))
    return groups


def main(model, output_dir, sharding="auto", steps=4, learning_rate=1e-5, beta=0.1):
    tokenizer = load_tokenizer(None, model)
    with Ranks() as ranks, make_sharder(SharderOptions(sharding=sharding), ranks) as sharder:
        sharder.load_policy(model)
        with (
            choose_logprob_path(sharder.policy, longest=128) as path,
            make_rollout(sharder, tokenizer, max_length=128) as rollout,
            Scorer(["length_penalty"], max_completion_length=MAX_TOKENS) as scorer,
        ):
            reference = sharder.reference()  # frozen, and sharded as the policy is
            for step in range(steps):
                groups = collect(step, Encoder(tokenizer), rollout, scorer)
                tokens = sum(len(sample.ids) for group in groups for sample in group.completions)
                for microbatch in make_microbatches(groups, sharder, path, keep_prompts=True):
                    with torch.no_grad():
                        ref_logps = microbatch.score(reference).logps  # [completion tokens]
                    logps = microbatch.score(sharder.policy).logps
                    advantages = [sample.advantage for sample in microbatch.completions for _ in sample.ids]
                    token_loss = -upload(advantages, ranks.device) * logps + beta * (logps - ref_logps) ** 2 / 2
                    sharder.backward(token_loss.sum() / tokens)  # a share of the mean over all ranks' tokens
                print(f"Step {step + 1}: {tokens} tokens, gradient norm {sharder.step(learning_rate):.3f}")
                rollout.weights_changed()
        sharder.save(Path(output_dir), "float32")


if __name__ == "__main__":
    main(*sys.argv[1:])
