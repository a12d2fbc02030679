"""The example's Rollout in each of the places where a plug-in can sample."""

from examples.engine import SecondCopy


class Remote(SecondCopy):
    remote = True


class RemoteForEveryRank(Remote):
    every_rank_samples = True


LOCAL = {"rollout": "examples.engine:SecondCopy"}
REMOTE = {"rollout": "tests.overlap.engines:Remote"}
EVERY_RANK = {"rollout": "tests.overlap.engines:RemoteForEveryRank"}
