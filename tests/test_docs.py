"""The README's and the manual's snippets run, with a tiny model in place of the one that they name."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from algos import GRPO
from algos.config.cli import parse
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = re.compile(r"HuggingFaceTB/SmolLM2-135M-Instruct|\bMODEL\b")
SNIPPETS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.fixture(autouse=True)
def users_folder(tmp_path, jsonl, monkeypatch):
    jsonl(tiny.QUESTIONS, "sums.jsonl")
    jsonl(tiny.PAIRS, "pairs.jsonl")
    jsonl(tiny.PAIRS, "instruction-data-with-preference.json")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", SNIPPETS)
def test_python(name, model_dir, tmp_path, monkeypatch):
    code = MODEL.sub(str(model_dir), SNIPPETS[name])
    (tmp_path / "snippet.py").write_text(code)
    flags = ["--model", str(model_dir), "--dataset", "sums.jsonl", "--max_steps", "1", "--reward_funcs"]
    monkeypatch.setattr(sys, "argv", ["snippet.py", *flags, "length_penalty"])
    names = runpy.run_path("snippet.py", run_name="__main__")
    if "algos" not in code:  # a reward
        [reward] = (name for name in names if not name.startswith("_"))
        GRPO.main([*flags, f"snippet.py:{reward}"])
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 1


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_commands(model_dir, tmp_path, monkeypatch):
    """In order, as some use what others made. In one process: test_examples.py has the launchers and the server."""
    text = MODEL.sub(str(model_dir), "\n".join(page.read_text() for page in PAGES).replace("\\\n", " "))
    commands = re.findall(r"^    .*-m (algos\.\w+) ([^#\n]*)", text, re.MULTILINE)
    assert {module for module, _ in commands} >= {"algos.grpo", "algos.dpo", "algos.export", "algos.report"}
    for module, flags in commands:
        if "vllm" in flags:
            assert parse(GRPO, shlex.split(flags))
            continue
        monkeypatch.setattr(sys, "argv", [module, *shlex.split(flags.replace("--sharding fsdp2", ""))])
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    assert (tmp_path / "my-model/model.safetensors").exists()
    assert (tmp_path / "comparison.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
