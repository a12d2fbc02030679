"""The work and the memory that rows cost are bounded, however large they are."""

import weakref
from dataclasses import dataclass

import pytest
from tokenizers import normalizers

from algos import DPO, GRPO
from sharding import UserError
from tests import tiny

HUGE = "The answer is yes. " * 100_000


class CharacterCounter:
    """A normalizer that changes nothing, and so sees all that the tokenizer is given."""

    characters = 0

    def normalize(self, text):
        self.characters += len(text.original)


@pytest.fixture
def counted():
    tokenizer = tiny.make_tokenizer()
    counter = CharacterCounter()
    tokenizer.backend_tokenizer.normalizer = normalizers.Normalizer.custom(counter)
    return tokenizer, counter


@pytest.mark.parametrize("prompt_format", ["chat", "plain"])
def test_a_prompt_that_cannot_fit_is_dropped_without_being_tokenized(run, counted, caplog, prompt_format):
    tokenizer, counter = counted
    rows = [{"prompt": HUGE}, {"prompt": "a"}]
    run(GRPO(), tokenizer=tokenizer, dataset=rows, prompt_format=prompt_format, check=True)
    assert "dropped 1 because the prompt is longer than the model's context" in caplog.text
    assert counter.characters < len(HUGE) / 10


@pytest.mark.parametrize("prompt_format", ["chat", "plain"])
def test_only_the_start_of_a_huge_answer_is_tokenized(run, counted, capsys, prompt_format):
    def first_answer(chosen, **settings):
        rows = [{"prompt": "a", "chosen": chosen, "rejected": "no"}]
        run(DPO(max_length=64), dataset=rows, prompt_format=prompt_format, check=True, **settings)
        return next(line for line in capsys.readouterr().out.splitlines() if "Answer 1" in line)

    tokenizer, counter = counted
    assert first_answer(HUGE, tokenizer=tokenizer) == first_answer(HUGE[:2000])
    assert counter.characters < len(HUGE) / 10


def test_few_large_rows_are_held_at_once(run):
    class Text(str):
        pass

    alive = weakref.WeakValueDictionary()
    most_alive = 0

    def rows():
        nonlocal most_alive
        for number in range(120):
            alive[number] = attachment = Text(HUGE)
            most_alive = max(most_alive, len(alive))
            yield tiny.PAIRS[0] | {"attachment": attachment}

    run(DPO(), dataset=rows(), check=True)
    assert most_alive < 30


def test_rows_keep_their_order_when_encoding_moves_between_threads_and_the_main_one(run):
    """Short words are cached, and encoded in the main thread. Text without spaces goes to other threads."""
    prompts = [f"{number}{'a' * 150}" if 600 <= number < 1500 else f"{number} b c d e f" for number in range(2100)]
    seen = []

    @dataclass(kw_only=True)
    class Listing(GRPO):
        def collect(self, step):
            seen.extend(row.prompt for row in step.rows + step.more_rows(len(prompts) - 1))
            return []

    run(Listing(), dataset=[{"prompt": prompt} for prompt in prompts], prompts_per_step=1)
    assert seen == prompts


@pytest.mark.parametrize("column", ["tools", "chat_template_kwargs"])
@pytest.mark.parametrize("depth", [200, 100_000])
def test_json_in_a_cell_may_not_be_nested_deeply(run, column, depth):
    row = tiny.PAIRS[0] | {column: "[" * depth + "]" * depth}
    with pytest.raises(UserError, match="limit of 100 levels"):
        run(DPO(), dataset=[row], check=True)
