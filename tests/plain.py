"""The maths in plain torch, one sequence at a time, sharing no code with the library."""

import json

import torch


def logps(model, prompt, completion, temperature=1.0):
    ids = torch.tensor([prompt + completion], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / temperature, -1)[range(len(completion)), completion]


def group_logps(model, groups, temperature=1.0):
    return torch.cat([logps(model, g.prompt_ids, c.ids, temperature) for g in groups for c in g.completions])


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in model.parameters()])


def relative_error(found, expected):
    assert expected.norm() > 0
    return float((found - expected).detach().norm() / expected.detach().norm())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
