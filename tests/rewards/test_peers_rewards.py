"""Rewards by TRL's and open-r1's names, and the form in which a function gets its input."""

import itertools
import random
import subprocess
import sys

import pytest
import trl.rewards
from trl.rewards import accuracy_rewards

from algos import GRPO
from rewards import RewardInput, Scorer, check_reward_name
from rewards.function_lookup import is_model
from sharding import UserError

GOLDS = [r"\frac{1}{3}", "42", r"Add them, and get $\boxed{x^2 + 1}$.", "no idea", "", r"$5 \text{ cm}$"]
TEXTS = [
    r"My answer is \boxed{\frac{1}{3}}",
    r"<think>Maybe \boxed{42}</think> So \boxed{\frac{2}{6}}",
    r"<think>Surely \boxed{42}",
    r"<think>a</think>b</think> The final answer is $42$.",
    r"</think> \boxed{1 + x^2}",
    r"<think></think>",
    r" <think>a</think> \boxed{5}",
    "<think>a\n<think>b</think>c",
    "42",
    "",
]
STREAM = random.Random(0)
IDS = [[STREAM.randrange(3) for _ in range(length)] for length in (1, 2, 3, 9, 40, 1024, 1025, 1200, 1280, 1300)]
WELL_FORMED = "<think>\na\n</think>\n<answer>\nb\n</answer>"


def scores_of(name, texts, golds=("1",), ids=None, **kwargs):
    rows = [RewardInput("q", {"solution": gold}, texts, ids or [[1]] * len(texts)) for gold in golds]
    with Scorer([name], workers=0, kwargs=kwargs) as scorer:
        return scorer.names[0], [score for row in scorer.score(rows).by_row for score in row]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("accuracy_reward", {}),
        ("trl.rewards.reasoning_accuracy_reward", {}),
        ("reasoning_accuracy_reward", {"reasoning_delimiters": ["So", "</think>"]}),
        ("trl.rewards.format_rewards.think_format_reward", {}),
        ("get_soft_overlong_punishment", {"max_completion_len": 1280, "soft_punish_cache": 256}),
        ("get_soft_overlong_punishment", {"max_completion_len": 9, "soft_punish_cache": 0}),
        ("trl.rewards.get_repetition_penalty_reward", {}),
        ("get_repetition_penalty_reward", {"ngram_size": 2, "max_penalty": -0.5}),
        ("get_cosine_scaled_reward", {"max_len": 1100, "max_value_wrong": -0.2}),
    ],
)
def test_a_reward_of_trls_name_gives_trls_scores(name, kwargs, monkeypatch):
    monkeypatch.setattr(accuracy_rewards._grader, "grade", accuracy_rewards._grade)  # which saves TRL's own process
    peer = getattr(trl.rewards, name.rpartition(".")[2])
    is_factory = peer.__name__.startswith("get_")
    if is_factory:
        peer = peer(**kwargs)
    cases = list(itertools.product(GOLDS, zip(TEXTS, IDS, strict=True)))
    extras = {}
    expected = peer(
        completions=[[{"role": "assistant", "content": text}] for _, (text, _) in cases],
        completion_ids=[ids for _, (_, ids) in cases],
        solution=[gold for gold, _ in cases],
        log_extra=extras.__setitem__,
        **({} if is_factory else kwargs),
    )

    logged_name, scores = scores_of(name, TEXTS, GOLDS, IDS, **kwargs)
    assert len(set(expected)) > 1
    assert logged_name == peer.__name__
    assert [score.reward for score in scores] == pytest.approx(expected)
    assert {column: [score.extras[column] for score in scores] for column in scores[0].extras} == extras


def test_trls_rewards_need_no_trl_and_take_an_answer_column():
    program = (
        "import sys; from rewards import RewardInput, Scorer; sys.modules['trl'] = None;"
        "row = RewardInput('q', {'answer': 7}, [r'\\boxed{7}', r'\\boxed{8}'], [[1], [1]]);"
        "print([score.reward for score in Scorer(['trl.rewards.accuracy_reward'], workers=0).score([row]).by_row[0]])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1.0, 0.0]\n"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "format",
            {
                WELL_FORMED: 1,
                WELL_FORMED + "\nmore": 1,
                WELL_FORMED + " more": 0,
                " " + WELL_FORMED: 0,
                "<think>a</think><answer>b</answer>": 0,
                "<think>\n</think>\n<answer>\nb\n</answer>": 0,
                "<think>\n\n</think>\n<answer>\n\n</answer>": 1,
            },
        ),
        ("tag_count", {WELL_FORMED: 1, WELL_FORMED * 2: 0, "<think>\na\n</think>\nb": 0.5, "<think>a</think>": 0}),
        ("reasoning_steps", {"1. a\n2. b": 1 / 3, "First, a\n- b\n* c Step 4: d": 1, "a": 0}),
        ("repetition_penalty", {"a b c A B C": -1 / 4, "a b": 0, "": 0}),
        ("cosine", {r"\boxed{1}".rjust(500): 0.75, r"\boxed{2}".rjust(1000): -0.5}),
    ],
)
def test_open_r1s_rewards(name, expected):
    logged_name, scores = scores_of(name, list(expected))
    assert logged_name == name
    assert [score.reward for score in scores] == pytest.approx(list(expected.values()))


@pytest.mark.parametrize(
    ("name", "message"),
    [("ioi_code", "sandbox"), ("length", "length_penalty"), ("trl.rewards.other", "no function 'other'")],
)
def test_a_peers_reward_that_is_missing_says_what_to_use(name, message):
    with pytest.raises(UserError, match=message):
        Scorer([name], workers=0)


def test_a_name_is_checked_with_no_import(tmp_path):
    for source in ("format", "missing.py:f", "missing.f", "trl.rewards.other", "org/model", str(tmp_path), len):
        check_reward_name(source)
    for source in ("acuracy", "code"):
        with pytest.raises(UserError, match=source):
            check_reward_name(source)


def test_a_users_model_or_function_may_have_a_peers_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cosine", "format"):
        (tmp_path / name).mkdir()
    (tmp_path / "cosine/config.json").write_text("{}")
    assert (is_model("cosine"), is_model("format")) == (True, False)

    (tmp_path / "tag_count.py").write_text("def cosine(completions):\n    return [7] * len(completions)\n")
    assert scores_of("tag_count.py:cosine", ["a"])[1][0].reward == 7
    monkeypatch.setattr(trl.rewards, "newer_reward", lambda completions: [8] * len(completions), raising=False)
    assert scores_of("trl.rewards.newer_reward", ["a"])[1][0].reward == 8


def test_trls_rewards_keep_a_row_with_a_blank_solution_and_say_that_they_read_no_other_column(run, caplog):
    rows = [{"prompt": "a", "solution": solution, "final": "2"} for solution in ("1", "", None)]
    flags = {"reward_funcs": ["trl.rewards.accuracy_reward"], "reward_workers": 0}
    samples = run(GRPO(num_generations=2), dataset=rows, answer_column="final", **flags).samples
    assert [(sample["extras"]["solution"], sample["reward"]) for sample in samples[::2]] == [
        ("1", 0),
        ("", None),
        ("2", 0),
    ]
    assert "--answer_column final has no effect on accuracy_reward" in caplog.text
    with pytest.raises(UserError, match="accuracy_reward needs a column `solution` or `answer`"):
        run(GRPO(), dataset=[{"prompt": "a"}], **flags)


def for_messages(prompts, completions):
    assert {prompt[0]["role"] for prompt in prompts} == {"user"}
    return [len(completion[0]["content"]) for completion in completions]


def test_a_reward_for_messages_trains_on_text_rows_with_the_flag_that_its_error_names(run):
    with pytest.raises(UserError, match=r"(?s)TypeError.*give --reward_input_format messages"):
        run(GRPO(), reward_funcs=[for_messages])
    samples = run(GRPO(), reward_funcs=[for_messages], reward_input_format="messages").samples
    assert [sample["reward"] for sample in samples] == [len(sample["completion"]) for sample in samples]


def test_a_reward_for_text_scores_chats_with_the_flag_that_its_error_names():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    batch = [RewardInput(chat, {}, ["a b", "c"], [[1], [2]])]

    def words(prompts, completions):
        return [
            len(f"{prompt.strip()} {text.strip()}".split()) for prompt, text in zip(prompts, completions, strict=True)
        ]

    with Scorer([words]) as scorer, pytest.raises(UserError, match="give --reward_input_format text"):
        scorer.score(batch)
    with Scorer([words], input_format="text") as scorer:
        assert [score.reward for score in scorer.score(batch).by_row[0]] == [5, 4]
    with Scorer([lambda: 1 / 0]) as scorer, pytest.raises(UserError, match=r"by zero$"):
        scorer.score(batch)
