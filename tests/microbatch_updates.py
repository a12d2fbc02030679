"""One SGD step through `make_microbatches`, in any layout, and the same step in plain torch."""

from dataclasses import dataclass

import torch

from rollout import Episode, choose_logprob_path, completions_of, make_microbatches
from sharding import Ranks, SharderOptions, make_sharder
from tests import plain, tiny


def groups_with_holes(shapes):
    """Every other completion is an episode, whose masked tokens skip the head."""
    groups = tiny.random_groups(shapes)
    for number, completion in enumerate(completions_of(groups)):
        completion.advantage = (-1) ** number * (1 + number / 4)
        completion.mask = [index % 5 not in (2, 3) for index in range(completion.length)]
        if number % 2:
            completion.episode = Episode()
    return groups


def loss_of(logps, completions):
    """Not linear in a completion's log-probs, so that it needs all of them in one place."""
    total = logps.sum() * 0
    for completion, own in zip(completions, logps.split([c.length for c in completions]), strict=True):
        total = total + completion.advantage * (own[torch.tensor(completion.mask)].mean() / 5).exp()
    return total


@dataclass
class Update:
    change: torch.Tensor  # of all weights
    tokens: list  # in each forward pass of the policy
    reference_tokens: list
    reference_error: float


def update(shapes, budget, kind="llama", model=None, watch=None, **options):
    """Call this in every rank. `model` has overrides of the tiny config."""
    groups = groups_with_holes(shapes)
    truth = tiny.make_model(kind, attention="eager", **model or {})
    options = SharderOptions(**{"optim": "sgd", "max_grad_norm": 0, "use_cpu": True} | options)
    with Ranks(options.use_cpu) as ranks, make_sharder(options, ranks) as sharder:
        sharder.load_policy(tiny.make_model(kind, **model or {}))
        policy = sharder.policy
        with choose_logprob_path(policy, 256) as path:
            before = _weights(sharder)
            reference = sharder.reference()
            microbatches = make_microbatches(groups, sharder, path, budget, keep_prompts=True)
            reference_tokens = []
            errors = [0.0]
            with torch.no_grad(), _counting(reference, reference_tokens):
                for microbatch in microbatches:
                    logps = microbatch.score(reference, details=False).logps.cpu()
                    if microbatch.groups:
                        mask = torch.tensor([kept for c in microbatch.completions for kept in c.mask])
                        errors.append(float((logps - plain.group_logps(truth, microbatch.groups))[mask].abs().max()))
            tokens = []
            if watch:
                watch(policy)
            with _counting(policy, tokens):
                for microbatch in microbatches:
                    sharder.backward(loss_of(microbatch.score(policy).logps, microbatch.completions))
            sharder.step(1.0)
            return Update(before - _weights(sharder), tokens, reference_tokens, max(errors))


def assert_plain(found, shapes, kind="llama", model=None, within=1e-4):
    groups = groups_with_holes(shapes)
    truth = tiny.make_model(kind, attention="eager", **model or {})
    expected = plain.gradient(truth, loss_of(plain.group_logps(truth, groups), completions_of(groups)))
    assert plain.relative_error(found.change, expected) < within
    assert found.reference_error < 10 * within


def _weights(sharder):
    policy = sharder.policy
    policy.placement.release()
    return torch.cat([policy.whole(name).flatten().float().cpu() for name in policy.weights])


def _counting(model, tokens):
    return model.lm.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
