"""What a command does with stray quotes, a doubtful header, huge numbers and YAML's surprises."""

import csv
from pathlib import Path

import pytest

from algos import GRPO

SUMS = "prompt,answer\n" + "Add 1 and 1,2\n" * 6


@pytest.fixture
def check(model_dir, tmp_path, monkeypatch, capsys):
    """Run `--check` on a data file with this content, and return what it prints."""
    monkeypatch.chdir(tmp_path)

    def check(name, content, flags="", status=0):
        Path(name).write_text(content)
        command = f"--model {model_dir} --dataset {name} --reward_funcs length_penalty --reward_workers 0 --check"
        found = 0
        try:
            GRPO.main(f"{command} {flags}".split())
        except SystemExit as exit_:
            found = exit_.code
        assert found == status
        return "".join(capsys.readouterr())

    return check


@pytest.fixture
def rows_seen(run, tmp_path):
    """The prompt and the answer of each row of a data file, as a reward gets them."""

    def rows_seen(name, content):
        seen = {}

        def reward(prompts, answer):
            seen.update(zip(prompts, answer, strict=True))
            return [0.0] * len(prompts)

        (tmp_path / name).write_text(content)
        run(GRPO(num_generations=2), dataset=tmp_path / name, reward_funcs=[reward])
        return seen

    return rows_seen


def test_two_stray_quotes_do_not_merge_rows(check):
    table = 'prompt\tanswer\n"Veni vidi: who said it?\tCaesar\nAdd 1 and 1\t2\nIn cm: 2"\t5.08\nAdd 2 and 2\t4\n'
    assert "line 2 has a quote that closes on line 4" in check("a.tsv", table, status=2)


def test_a_cell_may_start_with_a_quoted_word(rows_seen):
    table = 'prompt\tanswer\n"Ouch" means?\tpain\nAdd 1 and 1\t2\n'
    assert rows_seen("a.tsv", table) == {'"Ouch" means?': "pain", "Add 1 and 1": "2"}


def test_a_space_before_a_quoted_cell_does_not_make_its_quotes_text(rows_seen):
    assert rows_seen("a.csv", 'prompt, answer\nAdd 1 and 6, "7"\nA city,Oslo\n') == {
        "Add 1 and 6": "7",
        "A city": "Oslo",
    }


def test_a_cell_that_says_question_is_not_taken_for_the_header(check):
    table = "Vraag,Antwoord\nOne?,1\nA query?,question\nTwo?,2\n"
    assert "--prompt_column" in check("a.csv", table, status=2)
    assert "3 rows read" in check("a.csv", table, "--prompt_column Vraag")


def test_a_wide_header_is_not_compared_name_by_name(check, monkeypatch):
    operations = 0

    class CountedText(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            nonlocal operations
            operations += 1
            return str.__eq__(self, other)

        def __reduce__(self):
            return str, (str(self),)

        def strip(self):
            nonlocal operations
            operations += 1
            return CountedText(str.strip(self))

    class CountingReader:
        def __init__(self, *arguments, make=csv.reader, **options):
            self.reader = make(*arguments, **options)

        def __getattr__(self, name):
            return getattr(self.reader, name)

        def __iter__(self):
            return self

        def __next__(self):
            return [CountedText(cell) for cell in next(self.reader)]

    def operations_for(columns):
        before = operations
        names = ["prompt", *(f"c{number}" for number in range(1, columns))]
        assert "1 rows read" in check("wide.csv", ",".join(names) + "\n" + ",".join("x" * columns) + "\n")
        return operations - before

    monkeypatch.setattr(csv, "reader", CountingReader)
    assert 1000 < operations_for(1000) <= 11 * operations_for(100)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_generations 1000000000", "--num_generations must be at most 65,536"),
        ("--num_train_epochs 1e308", "--num_train_epochs must be at most 1,000,000,000"),
        ("--num_train_epochs 1e9 --prompts_per_step 1", "6,000,000,000 steps on this data, over the limit"),
        ("--num_generations 60000 --prompts_per_step 1000", "60,000,000 samples in a step, over the limit"),
        ("--per_device_train_batch_size 1000000 --gradient_accumulation_steps 1000000", "at most 1,048,576"),
        ("--num_generations_eval 60000 --eval_dataset many.csv", "over the limit of 16,777,216 for an evaluation"),
        ("--temperature 1e-300", "--temperature must be at least 1e-12"),
        ("--reward_kwargs " + '{"a":' * 101 + "1" + "}" * 101, "limit of 100 levels"),
        ("--chat_template_kwargs " + '{"a":' * 9000 + "1" + "}" * 9000, "limit of 100 levels"),
        ('--reward_kwargs {"a":1,"a":2}', "the key 'a' is given twice"),
    ],
    ids=lambda text: text[:24],
)
def test_a_command_over_a_limit_exits_with_2(check, flags, message):
    Path("many.csv").write_text(SUMS + "Add 2 and 2,4\n" * 300)
    error = check("a.csv", SUMS, flags, status=2)
    assert message in error
    assert len(error) < 1000


ALIASES = "".join(f"  a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(6))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("max_steps: 1\nmax_steps: 2\n", "'max_steps' is given twice"),
        ("reward_weights: " + "[" * 5000 + "]" * 5000, "limit of 100 levels"),
        (f"chat_template_kwargs:\n  a0: &a0 x\n{ALIASES}", "limit of 100,000 values"),
    ],
    ids=["repeated key", "deep", "aliases"],
)
def test_an_unclear_or_unbounded_config_exits_with_2(check, config, message):
    Path("run.yaml").write_text(config)
    assert message in check("a.csv", SUMS, "--config run.yaml", status=2)


def test_a_leading_zero_in_a_config_is_not_octal(check):
    Path("run.yaml").write_text("max_steps: 010\n")
    assert "Steps: 10," in check("a.csv", SUMS, "--config run.yaml")
