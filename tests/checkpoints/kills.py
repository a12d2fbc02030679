"""kill -9 at random moments. For more than the tests' few: python -m tests.checkpoints.kills 30"""

import itertools
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

import torch

from tests import tiny
from tests.checkpoints.tools import ALGORITHMS, MOVING, outcome, trained
from tests.ranks import context

CASES = list(itertools.product(ALGORITHMS, ["full", "lora"]))


def _train(case, model, folder, moment, counts):
    """A moment is the nth Python call: of the run, or of those during its saves. It also counts both."""
    torch.set_num_threads(1)
    calls, saving = {"any": 0, "save": 0}, []

    def count(frame, event, _):
        if frame.f_code.co_name in ("save", "save_final") and "algos" in frame.f_code.co_filename:
            if event == "call":
                saving.append(1)
            elif event == "return":
                saving.pop()
        if event in ("call", "c_call") and (calls["any"] or frame.f_code.co_name == "begin"):
            calls["any"] += 1
            calls["save"] += bool(saving)
            if moment and calls[moment[0]] == moment[1]:
                counts.send(bool(saving))
                os.kill(os.getpid(), signal.SIGKILL)

    name, kind = case
    sys.setprofile(count if counts else None)
    moving = MOVING if name != "remax" else {}
    settings = {"use_peft": kind == "lora", "save_total_limit": 2, "resume_from_checkpoint": True, **moving}
    trained(ALGORITHMS[name], model, folder, **settings)
    sys.setprofile(None)
    if counts:
        counts.send(calls)


def _process(case, model, folder, moment=None, counted=True):
    ours, theirs = context.Pipe()
    process = context.Process(target=_train, args=(case, model, folder, moment, theirs if counted else None))
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if moment else 0)
    return ours.recv() if counted else None


def survives(case, model, scratch, kinds, seed):
    """For a kill of each of these kinds: whether it came during a save, and whether the resumed run is the same."""
    stream, calls = random.Random(f"{case} {seed}"), _process(case, model, scratch / "unbroken")
    for number, kind in enumerate(kinds):
        in_save = _process(case, model, scratch / str(number), (kind, stream.randrange(1, int(0.97 * calls[kind]))))
        _process(case, model, scratch / str(number), counted=False)
        yield in_save, outcome(scratch / str(number)) == outcome(scratch / "unbroken")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in (tiny.make_model(), tiny.make_tokenizer()):
            part.save_pretrained(f"{folder}/model")
        kinds = list(itertools.islice(itertools.cycle(["any", "save"]), int(sys.argv[1]) // len(CASES)))
        runs = (survives(case, f"{folder}/model", Path(folder, "-".join(case)), kinds, seed=1) for case in CASES)
        in_save, same = zip(*itertools.chain.from_iterable(runs), strict=True)
    print(f"{len(same)} kills, {sum(in_save)} of them during a save: {sum(same)} resumed to bit-identical results")
