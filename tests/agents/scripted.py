"""A Rollout that writes what its row says, as a random model would never call a tool."""

import torch

from rollout import Completion, Rollout
from tests import plain, tiny

TOKENIZER = tiny.make_tokenizer()


class Scripted(Rollout):
    """It writes `script[n]` in an episode's turn n, and the last of them from then on."""

    foreign = False
    script = ("Done.",)

    def sync(self):
        pass

    def generate(self, requests, sampling):
        return [[self._turn(request) for _ in request.seeds] for request in requests]

    def _turn(self, request):
        turn = TOKENIZER.decode(request.prompt_ids).count("[assistant]") - 1
        text = self.script[min(turn, len(self.script) - 1)]
        whole = [*TOKENIZER.encode(text, add_special_tokens=False), tiny.EOS]
        ids = whole[: request.max_tokens]
        with torch.no_grad():
            logps = plain.logps(self.setup.sharder.policy.lm, request.prompt_ids, ids)
        return Completion(ids, finished=ids == whole, sampling_logps=logps.tolist())
