"""Where a run stands between two steps, but for its tensors, and that as JSON."""

from __future__ import annotations

import random
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from rollout import Completion, Group, Request, Sampling
from rollout.sampler import Ahead
from sharding.launch.ranks import Ranks

_LOGPS = ("old_logps", "ref_logps", "gap")  # which only the rank that computed them has


@dataclass(frozen=True)
class State:
    step: int = 0  # the steps that are done
    updates: int = 0  # those that changed the weights
    last_update: int = 0
    position: int = 0  # rows drawn
    tokens: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)  # of the last step
    collected: dict[str, float] = field(default_factory=dict)  # of `groups`
    sampled_finite: bool = True
    groups: list[Group] = field(default_factory=list)  # that the next step trains on again
    ahead: Ahead | None = None
    generators: dict[str, Any] = field(default_factory=dict)  # the global ones, which only users' code draws from

    def to_json(self, ranks: Ranks) -> dict[str, Any]:
        """Every rank calls it at once."""
        versions = ranks.gather([[_completion_json(c) for c in group.completions] for group in self.groups])
        groups = [
            {"prompt_ids": group.prompt_ids, "completions": list(map(_merged, *(own[index] for own in versions)))}
            for index, group in enumerate(self.groups)
        ]
        ahead = ranks.on_first(lambda: _ahead_json(self.ahead))
        return vars(self) | {"groups": groups, "ahead": ahead, "generators": ranks.gather(self.generators)}

    @classmethod
    def from_json(cls, stored: dict[str, Any], rank: int) -> State:
        groups = [Group(x["prompt_ids"], list(map(_completion, x["completions"]))) for x in stored["groups"]]
        if ahead := stored["ahead"]:
            results = [list(map(_completion, completions)) for completions in ahead["results"]]
            ahead = Ahead.done([Request(**x) for x in ahead["requests"]], Sampling(**ahead["sampling"]), results)
        generators = stored["generators"][rank % len(stored["generators"])]
        own: dict[str, Any] = {"groups": groups, "ahead": ahead, "generators": generators}
        return cls(**{name: x for name, x in stored.items() if name != "flat_batches"} | own)  # the logs hold that too


def _completion_json(completion: Completion) -> dict[str, Any]:
    return {name: x.tolist() if isinstance(x, torch.Tensor) else x for name, x in vars(completion).items()}


def _merged(*versions: dict[str, Any]) -> dict[str, Any]:
    return versions[0] | {name: x[name] for x in versions for name in _LOGPS if x[name] is not None}


def _completion(stored: dict[str, Any]) -> Completion:
    tensors: dict[str, Any] = {name: torch.tensor(stored[name]) for name in _LOGPS if stored[name] is not None}
    return Completion(**stored | tensors)


def _ahead_json(ahead: Ahead | None) -> dict[str, Any] | None:
    if ahead is None or ahead.results.exception():  # it will be sampled again
        return None
    results = [list(map(_completion_json, completions)) for completions in ahead.results.result()]
    return {"requests": list(map(asdict, ahead.requests)), "sampling": asdict(ahead.sampling), "results": results}


def generator_states(device: torch.device) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    states = {"python": random.getstate(), "numpy": [kind, np.asarray(keys).tolist(), *rest]}
    on_device = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return states | {
        name: x.numpy().tobytes().hex() for name, x in ({"cpu": torch.get_rng_state()} | on_device).items()
    }


def restore_generators(states: dict[str, Any], device: torch.device) -> None:
    def state(name: str) -> torch.Tensor:
        return torch.frombuffer(bytearray.fromhex(states[name]), dtype=torch.uint8)

    version, numbers, gauss = states["python"]
    random.setstate((version, tuple(numbers), gauss))
    np.random.set_state(tuple(states["numpy"]))
    torch.set_rng_state(state("cpu"))
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(state("cuda"), device)
