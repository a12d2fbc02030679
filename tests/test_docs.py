"""The README's and the manual's snippets run, with a tiny model in place of the one that they name."""

import re
import runpy
import shlex
import sys
from collections import Counter
from pathlib import Path

import pytest

from algos import GRPO
from algos.config.command_line import parse
from docs import generate_reference
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = re.compile(r"HuggingFaceTB/SmolLM2-135M-Instruct|\bMODEL\b")
FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\n")  # a snippet's first line, if the reader is to save it

SNIPPETS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```(?:python|yaml)\n(.*?)```", page.read_text(), re.DOTALL))
}
FILES = {FILE_NAME.match(code)[1]: code for code in SNIPPETS.values() if FILE_NAME.match(code)}
PROGRAMS = [name for name, code in SNIPPETS.items() if not FILE_NAME.match(code)]
CONVERSATION_WITH_A_CALL = [
    {"role": "user", "content": "What is 2 * 3?"},
    {"role": "assistant", "tool_calls": [{"name": "multiply", "arguments": {"a": 2, "b": 3}}]},
    {"role": "tool", "content": "6"},
    {"role": "assistant", "content": "6"},
]


@pytest.fixture(autouse=True)
def users_folder(tmp_path, jsonl, monkeypatch):
    jsonl(tiny.QUESTIONS, "sums.jsonl")
    jsonl(tiny.PAIRS, "pairs.jsonl")
    jsonl([{"messages": CONVERSATION_WITH_A_CALL}], "calls.jsonl")
    jsonl(tiny.PAIRS, "instruction-data-with-preference.json")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_python_snippet_trains_a_model(name, model_dir, tmp_path):
    (tmp_path / "snippet.py").write_text(MODEL.sub(str(model_dir), SNIPPETS[name]))
    runpy.run_path("snippet.py", run_name="__main__")
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 1


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_commands_run_with_the_files_that_the_pages_give(saved_model, tmp_path, monkeypatch):
    """In order, as some use what others made. In one process: test_examples.py has the launchers and the server."""
    model_dir = saved_model(max_position_embeddings=1024)  # with room for a tool's schema
    for name, code in FILES.items():
        (tmp_path / name).write_text(MODEL.sub(str(model_dir), code))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.syspath_prepend(tmp_path)
    text = MODEL.sub(str(model_dir), "\n".join(page.read_text() for page in PAGES).replace("\\\n", " "))
    commands = re.findall(r"^    (?:.*-m (algos\.\w+)|python (\S+\.py))([^#\n]*)", text, re.MULTILINE)
    used = " ".join(map(" ".join, commands)) + FILES["tutorial.yaml"]
    assert [name for name in FILES if Path(name).stem not in used] == []

    for module, script, flags in commands:
        arguments = shlex.split(re.sub(r"--sharding fsdp2|--sequence_parallel_size \d+", "", flags))
        monkeypatch.setattr(sys, "argv", [module or script, *arguments])
        if "vllm" in flags or "sglang" in flags:
            assert parse(GRPO, arguments)
        elif script:
            runpy.run_path(script, run_name="__main__")
        else:
            runpy.run_module(module, run_name="__main__", alter_sys=True)

    for folder in ("my-model", "runs/own", "runs/tutorial"):
        assert (tmp_path / folder / "model.safetensors").exists()
    assert (tmp_path / "comparison.html").exists()


def anchors_of(path):
    """As GitHub makes them: a heading that repeats gets a number."""
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {*counts, *(f"{anchor}-{repeat}" for anchor, count in counts.items() for repeat in range(1, count))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path)


def test_the_manual_names_only_files_that_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    paths = re.findall(r"`((?:algos|rollout|sharding|tests|examples|rewards(?=/[a-z_]+[/.]))/[\w./]*)`", text)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("name", generate_reference.PAGES)
def test_the_generated_reference_is_current(name):
    assert (ROOT / "docs" / name).read_text() == generate_reference.PAGES[name](), "Run `make docs`."
