"""Whatever a reward does to its process or its arguments, each score stays with its completion."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from rewards.attempts import Attempts, Progress

from rewards import Scorer
from sharding import RunError

ROOT = Path(__file__).parents[2]


def scores_for(scorer, *numbers):
    batch = [Attempts("a?", {}, [str(number) for number in numbers], [[1]] * len(numbers))]
    return [score.reward for score in scorer.score(batch, Progress()).by_row[0]]


@pytest.mark.parametrize(("child", "status"), [("returns", 0), ("exits", 3), ("raises", 1)])
@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
def test_a_reward_that_forks_misplaces_no_score(child, status, is_async):
    def forks(completions):
        pid = os.fork()
        if pid == 0:
            {"returns": lambda: None, "exits": lambda: sys.exit(3), "raises": lambda: 1 / 0}[child]()
            return [-1] * len(completions)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status
        return [int(text) for text in completions]

    async def forks_later(completions):
        return forks(completions)

    with closing(Scorer([forks_later if is_async else forks], timeout=5)) as scorer:
        assert [scores_for(scorer, n, n + 1) for n in (10, 20, 30)] == [[10, 11], [20, 21], [30, 31]]


def test_a_file_that_forks_as_it_is_imported_misplaces_no_score(tmp_path):
    (tmp_path / "mine.py").write_text("import os\nos.fork()\nscore = lambda completions: list(map(int, completions))\n")
    with closing(Scorer([f"{tmp_path}/mine.py:score"])) as scorer:
        assert [scores_for(scorer, n) for n in (1, 2, 3)] == [[1], [2], [3]]


def test_a_fork_in_the_training_process_does_not_go_on_as_a_second_trainer():
    program = (
        "import os\nfrom rewards import Scorer\nfrom rewards.attempts import Attempts, Progress\n"
        "scorer = Scorer([lambda: [os.fork() > 0]])\n"
        "print(scorer.score([Attempts('a?', {}, ['b'], [[1]])], Progress()).by_row[0][0].reward)\n"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split() == ["1.0"]


def test_the_reply_to_a_call_that_was_given_up_is_not_taken_for_the_next(tmp_path):
    def waits(completions):
        (tmp_path / "called").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return [int(text) for text in completions]

    with closing(Scorer([waits], timeout=60)) as scorer:
        scorer.stopping.is_set = (tmp_path / "called").exists
        with pytest.raises(RunError, match="given up"):
            scores_for(scorer, 1)
        del scorer.stopping.is_set
        (tmp_path / "go").touch()
        assert scores_for(scorer, 2) == [2]


def test_a_reward_can_terminate_its_own_processes():
    def terminates():
        context = multiprocessing.get_context("fork")
        started = context.Event()
        process = context.Process(target=lambda: (started.set(), time.sleep(1000)))
        process.start()
        started.wait()
        process.terminate()
        process.join(5)
        return [process.exitcode]

    with closing(Scorer([terminates], timeout=60)) as scorer:
        assert scores_for(scorer, 1) == [-signal.SIGTERM]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reward_that_changes_one_completions_prompt_or_column_changes_no_other(workers):
    def changes(prompts, completions, tests):
        for prompt, completion, cases in zip(prompts, completions, tests, strict=True):
            prompt += completion
            prompt[0]["content"] += "!"
            cases["left"].pop()
        return [100 * len(p) + 10 * len(p[0]["content"]) + len(t["left"]) for p, t in zip(prompts, tests, strict=True)]

    row = Attempts([{"role": "user", "content": "a?"}], {"tests": {"left": [1, 2, 3, 4]}}, ["x", "y", "z"], [[1]] * 3)
    with closing(Scorer([changes, changes], workers=workers)) as scorer:
        [scores] = scorer.score([row], Progress()).by_row
    assert [list(score.by_function.values()) for score in scores] == [[233, 233]] * 3
    assert (row.prompt, row.columns) == ([{"role": "user", "content": "a?"}], {"tests": {"left": [1, 2, 3, 4]}})


STARTS_PROCESSES = """
import ctypes, multiprocessing, os, subprocess

def score():
    global pool
    pool = multiprocessing.get_context("fork").Pool(2)
    pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    pids.append(subprocess.Popen(["sleep", "1000"]).pid)
    pids.append(subprocess.Popen(["/bin/sleep", "1000"], start_new_session=True, env={}).pid)
    pids.append(int(subprocess.check_output("setsid sleep 1000 >/dev/null & echo $!", shell=True)))
    print(*pids, flush=True)
    if os.environ["THEN"] == "hang":
        ctypes.PyDLL(None).pause()  # with the interpreter's lock held
    return [0]
"""
TRAINER = """
import sys
from rewards import Scorer
from rewards.attempts import Attempts, Progress

scorer = Scorer([sys.argv[1]])
scorer.score([Attempts("a?", {}, ["b"], [[1]])], Progress())
print("scored", flush=True)
sys.stdin.read()
scorer.close()
"""


def survivors(processes):
    """Those that have not ended after a generous wait."""
    deadline = time.monotonic() + 10
    alive = list(processes)
    while alive and time.monotonic() < deadline:
        time.sleep(0.01)
        alive = [process for process in alive if is_alive(process)]
    return alive


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(("then", "is_killed"), [("hang", True), ("return", True), ("return", False)])
def test_a_rewards_pools_and_subprocesses_end_with_the_run(tmp_path, then, is_killed):
    (tmp_path / "mine.py").write_text(STARTS_PROCESSES)
    command = [sys.executable, "-c", TRAINER, f"{tmp_path}/mine.py:score"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"THEN": then}, **pipes) as trainer:
        started = [psutil.Process(int(pid)) for pid in trainer.stdout.readline().split()]
        assert then == "hang" or trainer.stdout.readline() == "scored\n"
        if is_killed:
            trainer.kill()
    left = survivors(started)
    for process in left:
        process.kill()
    assert (len(started), left) == (6, [])
