"""report.html, its command, and the final summary."""

import json
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from algos import DPO, GRPO, Callback
from algos.report import charts, reporter
from algos.report.__main__ import main
from tests import plain, tiny

ATTACK = '</pre></title></svg><script>alert("$x^$")</script><img src=x onerror=alert(1)>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(monkeypatch):
    def report(*arguments):
        monkeypatch.setattr(sys, "argv", ["report", *map(str, arguments)])
        main()

    return report


def test_it_has_the_curves_the_samples_and_the_settings(run, caplog):
    settings = {"max_steps": 2, "learning_rate": 0.01, "eval_dataset": tiny.QUESTIONS[:2], "write_report": True}
    found = run(GRPO(beta=0.1), **settings)
    page = Page(found.output_dir / "report.html")
    titles = ["Training reward", "Held-out reward", "KL", "Entropy", "Length", "Gradient norm", "Time by phase"]
    assert [title for title in [*titles, "spread_reward", "learning_rate"] if title not in page.text] == []
    assert page.tags.count("svg") == page.tags.count("figure") > len(titles)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))

    late = plain.read_lines(found.output_dir / "final_completions.jsonl")
    assert [row["prompt"] for row in late[::2]] == [row["prompt"] for row in tiny.QUESTIONS[:4]]
    assert page.tags.count("pre") == 2 * (1 + 2 + 2)  # the held-out prompts
    before, after = (row["eval_reward"] for row in found.metrics if "eval_reward" in row)
    for text in (caplog.text, page.text):
        assert "On the held-out rows, steps 0 and 2" in text
        assert re.search(rf"Reward from spread_reward\D+{before:.4g} +± \S+\s+{after:.4g} +± ", text)
    assert "can stay at 0" in caplog.text
    assert f"The model is in {found.output_dir}" in caplog.text


def test_preferences_have_margins(run, caplog):
    page = Page(run(DPO(), max_steps=4, learning_rate=0.01, write_report=True).output_dir / "report.html")
    assert "Margins" in page.text
    assert "pre" not in page.tags
    assert "Preference accuracy  " in caplog.text
    assert "training rows, the first and the last 2 steps" in caplog.text


def test_the_report_changes_no_weight(run):
    with_, without = (run(GRPO(), max_steps=2, learning_rate=0.01, write_report=on) for on in (True, False))
    assert with_.weights.equal(without.weights)
    assert not (without.output_dir / "report.html").exists()


def test_a_script_in_a_completion_or_any_other_text_stays_text(run, report, tmp_path):
    def reward(completion_ids):
        return tiny.spread_reward(completion_ids)

    reward.__name__ = "<script>name"
    rows = [{"prompt": [{"role": "user", "content": ATTACK}]}]
    folder = run(
        GRPO(), dataset=rows, reward_funcs=[reward], run_name=ATTACK, output_dir=tmp_path / "<script>"
    ).output_dir
    samples = [row | {"completion": ATTACK} for row in plain.read_lines(folder / "completions.jsonl")]
    (folder / "completions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in samples))
    report(folder)
    page = Page(folder / "report.html")
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count(ATTACK) == 3  # the prompt, and two samples
    assert "<script>name" in page.text


def test_it_is_refreshed_during_the_run_and_drawn_when_it_fails(run, monkeypatch, tmp_path):
    seen = []

    class Look(Callback):
        def on_step(self, metrics):
            seen.append(re.search(r"at step \d+ of 5", Page(tmp_path / "run/report.html").text)[0])
            if metrics["step"] == 2:
                raise KeyError

    monkeypatch.setattr(reporter, "REFRESH", 0)
    with pytest.raises(KeyError):
        run(DPO(), max_steps=5, learning_rate=0.01, write_report=True, output_dir=tmp_path / "run", callbacks=[Look()])
    assert seen == ["at step 1 of 5", "at step 2 of 5"]
    assert "at step 2." in Page(tmp_path / "run/report.html").text


def test_a_prompt_that_comes_up_again_shows_its_newest_samples(run, report):
    folder = run(GRPO(), dataset=tiny.QUESTIONS[:3], max_steps=3, learning_rate=0.01).output_dir
    with (folder / "completions.jsonl").open("a") as log:
        log.write(f'{{"step": 4, "prompt": "{tiny.QUESTIONS[0]["prompt"]}", "completion": "cut sh')
    report(folder)
    assert re.findall(r"(?:Before|After) \(step (\d)", Page(folder / "report.html").text) == list("13") * 3


def test_runs_are_overlaid_with_their_differences(run, report, tmp_path):
    folders = [run(DPO(beta=beta), max_steps=2, learning_rate=0.01).output_dir for beta in (0.1, 0.3)]
    report(*folders, "--output", tmp_path / "both.html")
    text = Page(tmp_path / "both.html").text
    assert "run0: margins" in text
    assert "run1: margins" in text
    assert "beta0.10.3" in text.partition("All settings")[0]


def test_a_run_of_an_earlier_release_is_drawn(report, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "checkpoints/format_1/run", tmp_path / "run")
    report(tmp_path / "run")
    assert "GRPO" in Page(tmp_path / "run/report.html").text


def test_a_long_run_is_drawn_from_means():
    points = charts._points([{"step": n, "kl": None if n == 5 else n % 2} for n in range(1, 30002)], "kl")
    assert len(points) == charts.MOST_POINTS
    assert [y for _, y in points] == pytest.approx([0.5] * len(points), abs=0.011)


def test_the_users_own_files_stay(run, tmp_path, caplog, report, capsys):
    for name in ("report.html", "README.md"):
        (tmp_path / name).write_text("mine")
    run(DPO(), output_dir=tmp_path, write_report=True)
    assert caplog.text.count("A file of your own is there") == 2
    for arguments, message in (([tmp_path], "Give another --output"), ([tmp_path / "absent"], "Give a run's")):
        with pytest.raises(SystemExit, match="2"):
            report(*arguments)
        assert message in capsys.readouterr().err
    assert [(tmp_path / name).read_text() for name in ("report.html", "README.md")] == ["mine", "mine"]
