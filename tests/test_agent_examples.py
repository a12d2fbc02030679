"""The examples of tools and environments, and the demo's calculator task, at tiny size."""

import asyncio
import json
import re
import runpy
import socket
import subprocess
import sys
import time

import pytest

from algos import GRPO, calculator_demo, demo
from examples.agents.calculator import calculator
from examples.agents.guessing_game import GUESSES, HIGHEST, GuessingGame
from tests import plain, tiny
from tests.ranks import free_port
from tests.recipes import EXAMPLES

AGENTS = EXAMPLES / "agents"


@pytest.fixture
def train_example(saved_model, tmp_path):
    """Run the command in an example's docstring, with a tiny model, and return the episodes."""

    def train(name, *flags):
        text = (AGENTS / name).read_text().replace("\\\n", "").replace("examples/", f"{EXAMPLES}/")
        documented = re.search(r"python -m algos.grpo --model MODEL (.*)", text)[1].split()
        tiny_size = "--max_steps 1 --prompts_per_step 2 --num_generations 2 --max_turn_length 4 --use_cpu"
        folders = ["--model", saved_model(max_position_embeddings=2048), "--output_dir", tmp_path / "run"]
        GRPO.main(list(map(str, [*documented, *tiny_size.split(), *folders, *flags])))
        samples = plain.read_lines(tmp_path / "run/completions.jsonl")
        assert [sample["episode"]["error"] for sample in samples] == [""] * 4
        return samples

    return train


@pytest.fixture
def openenv_url(monkeypatch):
    port = free_port()
    with subprocess.Popen([sys.executable, AGENTS / "openenv_server.py", "--port", str(port)]) as server:
        try:
            wait_until_listening(server, port)
            monkeypatch.setenv("OPENENV_URL", f"http://127.0.0.1:{port}")
            yield
        finally:
            server.kill()


def wait_until_listening(server, port):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    pytest.fail("The OpenEnv server did not start.")


@pytest.mark.parametrize(
    ("expression", "result"), [("123 * 456", "56088"), ("0.1 + 0.2", "0.3"), ("-(1 + 2) / 4", "-0.75"), (7, "7")]
)
def test_the_calculator_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize("expression", ["len('a')", "9 ** 9 ** 9", "1 / 0", "1 +", "", "1 + " * 100 + "1", "1e999"])
def test_the_calculator_says_what_it_cannot_do(expression):
    with pytest.raises(ValueError, match=r"^(Use only|The expression)"):
        calculator(expression)


def test_the_calculator_is_offered(train_example, jsonl):
    [sample, *_] = train_example("calculator.py", "--dataset", jsonl(tiny.QUESTIONS), "--reward_workers", 0)
    assert "Work out an arithmetic expression" in tiny.make_tokenizer().decode(sample["prompt_ids"])


def test_a_binary_search_wins_the_guessing_game():
    for seed in range(50):
        game = GuessingGame()
        game.reset(seed)
        low, high, done = 1, HIGHEST, False
        while not done:
            guess = (low + high) // 2
            hint, reward, done = game.step(f"Is it {guess}?")
            low, high = (guess + 1, high) if "higher" in hint else (low, guess - 1)
        assert reward == 1


def test_the_guessing_game_trains(train_example):
    for sample in train_example("guessing_game.py"):
        assert sample["episode"]["turns"] == GUESSES or sample["reward"] > 0
        assert 0 in sample["completion_mask"]


def test_the_reasoning_gym_task_trains_and_pays_less_for_a_second_try(train_example):
    from examples.agents.reasoning_gym_task import TASK, ReasoningGymTask

    assert {sample["episode"]["turns"] for sample in train_example("reasoning_gym_task.py")} == {2}
    right = f"<answer>{TASK[3]['answer']}</answer>"
    for texts, reward in (([right], 1), (["no idea", right], 0.5)):
        task = ReasoningGymTask()
        task.reset(seed=3)
        assert [task.step(text) for text in texts][-1][1:] == (reward, True)


def test_openenv_trains_and_can_be_won(openenv_url, train_example):
    assert {sample["reward"] for sample in train_example("openenv_client.py")} <= {-1, 0, 1}

    async def play(game):
        text, done = await game.reset(seed=0), False
        while not done:
            sticks = int(re.search(r"(?:There are|leaves) (\d+)", text)[1])
            text, reward, done = await game.step(str(sticks % 4))
        await game.close()
        return reward

    assert asyncio.run(play(runpy.run_path(str(AGENTS / "openenv_client.py"))["OpenEnvGame"]())) == 1


def test_the_demo_holds_out_other_products_than_it_trains_on():
    rows = calculator_demo.products(2000)
    pairs = [sorted(map(int, re.findall(r"\b\d{3}\b", row["prompt"]))) for row in rows]
    assert len(set(map(tuple, pairs))) == len(rows)
    assert [left * right for left, right in pairs] == [row["answer"] for row in rows]
    assert calculator_demo.products(200) == rows[:200]
    assert not any(re.search(r"\d{3}", row["messages"][0]["content"]) for row in calculator_demo.demonstrations(24))


def test_the_calculator_demo_reports_each_stage(saved_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(calculator_demo, "HELD_OUT_PROBLEMS", 2)
    monkeypatch.setitem(calculator_demo.SFT_SETTINGS, "max_steps", 1)
    model = saved_model(max_position_embeddings=2048)
    flags = f"--task calculator --model {model} --max_steps 1 --output_dir {tmp_path}"
    monkeypatch.setattr(sys, "argv", ["demo", *flags.split()])
    demo.main()
    printed = dict(re.findall(r"^  (a[tf].*): (\d\.\d+) ±", capsys.readouterr().out, re.MULTILINE))
    assert len(printed) == 5
    results = json.loads((tmp_path / "evaluate-after-grpo/results.json").read_text())
    assert float(printed["after GRPO"]) == results["reward"]
    assert results["episodes/count"] == 2
