"""Episodes in the metrics, the logs, the findings and the report."""

import pytest

from algos import GRPO, Evaluate, train
from algos.outputs.jsonl_logs import completion_row, encode_row
from algos.report.findings import FindingDetector
from algos.report.html_report import write_report
from algos.report.log_reader import RunLog
from algos.trainer.episode_metrics import describe_episodes
from rollout import ChatContext, Completion, Episode, Group
from tests import plain
from tests.algos.test_evaluate import results_in, settings_for
from tests.report.test_page import ATTACK, Page


def episode(tokens=1, **fields):
    return Completion([5] * tokens, episode=Episode(**{"turns": 1, "sampled_tokens": 1} | fields))


def test_the_metrics_count_failed_and_greedy_episodes_too():
    samples = [
        episode(20, turns=3, sampled_tokens=8, opening_tokens=2, tool_calls=4, tool_errors=1, cut_observations=2),
        episode(9, turns=2, sampled_tokens=5, tool_calls=1, tool_errors=1, ending="max_turns"),
        episode(turns=0, sampled_tokens=0, ending="error"),
    ]
    assert describe_episodes([Group([1], samples, greedy=episode(50, ending="timeout"))]) == {
        "episodes/count": 4,
        "episodes/mean_turns": 1.5,
        "episodes/max_turns": 3,
        "episodes/mean_observation_tokens": 7,
        "episodes/cut_observations": 2,
        "episodes/timeouts": 1,
        "episodes/errors": 1,
        "episodes/ended/done": 0.25,
        "episodes/ended/max_turns": 0.25,
        "episodes/ended/max_length": 0,
        "episodes/ended/timeout": 0.25,
        "episodes/ended/error": 0.25,
        "episodes/tool_calls": 5,
        "episodes/tool_errors": 2,
        "tools/call_frequency": 1.25,
        "tools/failure_frequency": 0.4,
    }


def test_only_a_run_with_tools_has_their_metrics():
    assert describe_episodes([Group([1], [Completion([5])])]) == {}
    assert "tools/call_frequency" not in describe_episodes([Group([1], [episode()], chat=ChatContext([], [], {}))])
    unused = describe_episodes([Group([1], [episode()], chat=ChatContext([], [{"name": "f"}], {}))])
    assert unused["tools/call_frequency"] == unused["tools/failure_frequency"] == 0


@pytest.mark.parametrize("only_evaluates", [False, True])
@pytest.mark.parametrize(
    ("fields", "title", "remedy"),
    [
        ({}, None, ""),
        ({"ending": "timeout"}, "Many episodes time out", "--environment_timeout from 7"),
        ({"ending": "error"}, "The environment often fails", "completions.jsonl"),
        ({"tool_errors": 1}, "Many tool calls fail", "100% of them"),
        ({"tool_calls": 0}, "No tool is called", "--system_prompt"),
        ({"ending": "max_turns"}, "Most episodes run out of turns", "raise --max_tool_calling_iterations."),
        ({"cut_observations": 1}, "Many observations are cut", "raise --max_completion_length"),
    ],
)
def test_findings(fields, title, remedy, only_evaluates):
    group = Group([1], [episode(**{"tool_calls": 1} | fields)], chat=ChatContext([], [{"name": "f"}], {}))
    metrics = describe_episodes([group])
    rows = [{"step": step} | metrics for step in (1, 2)]
    if only_evaluates:
        rows = [{"step": 0, "eval_runtime": 1} | {f"eval_{name}": value for name, value in metrics.items()}]
    config = {"environment_timeout": 7, "max_tool_calling_iterations": 2}
    found = FindingDetector(config, 0 if only_evaluates else 2, rows).found
    assert list(found) == ([title] if title else [])
    assert not title or remedy in found[title].text


def test_a_transcript_has_every_turn_and_all_of_it_stays_text(tmp_path):
    call = {"type": "function", "function": {"name": f"tool {ATTACK}", "arguments": {"x": "é"}}}
    messages = [
        {"role": "assistant", "content": None, "reasoning_content": f"thought {ATTACK}", "tool_calls": [call]},
        {"role": "tool", "name": f"name {ATTACK}", "content": str({"error": ATTACK})},
        {"role": "assistant", "content": f"answer {ATTACK}"},
        {"role": f'" role {ATTACK}', "content": "half a pair \ud800 [truncated]"},
    ]
    system = {"role": "system", "content": "The rules."}
    samples = [
        episode(
            prompt=[system, {"role": "user", "content": "Room 1."}], messages=messages, tool_calls=1, tool_errors=1
        ),
        episode(prompt=[system, {"role": "user", "content": "Room 2."}], ending="error", error=f"raised {ATTACK}"),
    ]
    lines = [encode_row(completion_row(1, Group([1]), sample)) for sample in samples]
    (tmp_path / "completions.jsonl").write_bytes(b"".join(lines))
    write_report(tmp_path / "report.html", [RunLog(tmp_path, {"algorithm": "GRPO"}, [], [])])

    page = Page(tmp_path / "report.html")
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count("The rules.") == 1
    text = " ".join(page.text.split())
    in_order = [
        *("The rules.", "1 tool call (1 failed)", "Room 1.", "assistant turn 1", f"thought {ATTACK}"),
        *(f'tool {ATTACK}(x="é")', f"name {ATTACK} error", "assistant turn 2", f"answer {ATTACK}", "cut half a pair"),
        *("The environment failed", "Room 2.", f"raised {ATTACK}"),
    ]
    positions = [text.index(part) for part in in_order]
    assert positions == sorted(positions)


class Rooms:
    """Its rows differ only in `room`. It fails in room 2."""

    def reset(self, room):
        self.room = room
        return f"You are in room {room}."

    def step(self, text):
        if self.room == 2:
            raise ValueError("The door is locked.")
        return "Go on.", len(text) / 10, False


ROOMS = {
    "environment": Rooms,
    "dataset": [{"prompt": "Play.", "room": room} for room in range(6)],
    "reward_funcs": [],
    "max_turns": 2,
    "max_turn_length": 4,
    "max_completion_length": 60,
}


def test_the_report_pairs_each_rows_first_episodes_with_the_final_models(run):
    found = run(GRPO(num_generations=2), **ROOMS, max_steps=2, learning_rate=0.01, write_report=True)
    assert [row["episodes/errors"] for row in found.metrics] == [2, 0]
    for sample in found.samples:
        assert len(sample["completion_mask"]) == len(sample["completion_ids"])
        failed = sample["episode"]["ending"] == "error"
        assert sum(sample["completion_mask"]) == (0 if failed else sample["episode"]["sampled_tokens"])

    final = plain.read_lines(found.output_dir / "final_completions.jsonl")
    assert [row["episode"]["prompt"] for row in final] == [row["episode"]["prompt"] for row in found.samples[:8]]
    text = Page(found.output_dir / "report.html").text
    assert [text.count(f"You are in room {room}.") for room in range(5)] == [1, 1, 1, 1, 0]
    assert text.count("After (step 2)") == text.count("ValueError: The door is locked.") == 4
    assert [title for title in ("Turns in an episode", "Episodes that ended early") if title not in text] == []
    assert "Failed tool calls" not in text


def test_episodes_of_replaced_groups_are_counted(run):
    [row] = run(GRPO(num_generations=2, dynamic_sampling=True), **ROOMS).metrics
    assert row["episodes/errors"] >= 2
    assert row["episodes/count"] == 2 * (3 + row["dynamic_sampling/replaced_groups"])


def test_a_resumed_evaluation_reads_its_episodes_back(model_dir, tmp_path):
    settings = settings_for(model_dir, tmp_path, **ROOMS, num_generations=2)
    train(Evaluate(), **settings)
    first = results_in(tmp_path)
    assert (first["episodes/count"], first["episodes/errors"], first["unscored_rows"]) == (12, 2, 1)
    assert first["completions/max_length"] <= 8 < first["episodes/mean_observation_tokens"]
    train(Evaluate(), **settings, resume_from_checkpoint=True)
    assert results_in(tmp_path) == first


def test_a_changed_limit_shows_in_the_comparison(run, caplog):
    settings = ROOMS | {"eval_dataset": ROOMS["dataset"][:2], "learning_rate": 0.01, "save_steps": 1}
    folder = run(GRPO(num_generations=2), **settings).output_dir
    evaluated = plain.read_lines(folder / "eval_completions.jsonl")
    assert all(sample["episode"]["turns"] == 2 and 0 in sample["completion_mask"] for sample in evaluated)
    resumed = settings | {"max_turns": 1, "max_steps": 2, "output_dir": folder, "resume_from_checkpoint": True}
    assert run(GRPO(num_generations=2), **resumed).metrics[-1]["eval_episodes/mean_turns"] == 1
    assert "--max_turns was 2 and is now 1" in caplog.text
    assert "max_turns went from 2 to 1" in caplog.text
