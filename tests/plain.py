"""The maths in plain torch, one sequence at a time, sharing no code with the library."""

import json
from itertools import accumulate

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


def without_timings(row):
    """A row of metrics, less those that differ between two runs of the same work."""
    return {name: x for name, x in row.items() if not name.endswith("time") and not name.startswith("perf/")}


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def peak_bytes(profile):
    """The most that torch's CPU allocator held at once during a profile with `profile_memory`."""
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
