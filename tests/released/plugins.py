"""A user's reward and Rollout. The stored config.yaml files name them, so they cannot be moved or renamed."""

from typing import ClassVar

from tests.released.examples.engine import SecondCopy


def spread(completion_ids):
    """Differs between almost any two samples."""
    return [sum(ids) % 17 / 17 for ids in completion_ids]


class RemoteCopy(SecondCopy):
    """Can sample ahead, as a server can. It notes the seed of each sample that it draws."""

    remote = True
    seeds_drawn: ClassVar[list[int]] = []

    def complete(self, request, seed, sampling):
        self.seeds_drawn.append(seed)
        return super().complete(request, seed, sampling)
