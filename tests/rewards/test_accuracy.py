import pytest

import rewards
from rewards import accuracy
from sharding import UserError


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("It costs $70,000.", 70000),
        ("$18.00", "18"),
        ("**73**", 73),
        ("#### 42\n" + "and 7 more " * 40, 42),
        ("#### 1. Add them\nSo we get 9", 9),
        (r"\boxed{840} so \boxed{840}, in 2 steps", 840),
        (r"\boxed{004}", 4),
        (r"\boxed{x = 5 \text{ cm}}", 5),
        (r"\boxed{\frac{1}{2}}", 0.5),
        (r"\boxed{\text{18}}", 18),
        (r"\boxed{\mathbf{1\,800}}", 1800),
        (r"\boxed{18 square feet.}", 18),
        ("3 1/2 cups", 3.5),
        (r"\boxed{-3\frac{1}{2}}", -3.5),
        ("It is \N{EN DASH}4", -4),
        ("1000", "1,000"),
        ("72 clips", "48+24 = <<48+24=72>>72 clips.\n#### 72"),
        ("2 - 7 = -5", -5),
        ("a loss of -$5", -5),
        ("about .5", "1/2"),
        ("0.00001", 1e-05),
        ([{"role": "assistant", "content": "It is 3."}], 3),
        ("<answer>It is 7 apples</answer> of 9", 7),
        ("It is 2^{10}", 1024),
        (r"\boxed{\sqrt{16}}", 4),
        (r"So \boxed{\sqrt{12}}.", r"2\sqrt{3}"),
        (r"It is $2 \sqrt 3$", r"Thus $\boxed{\sqrt{12}}$."),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1"),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)"),
        ("1/2^98", "1/2^98"),
        (r"<think>maybe \boxed{4}</think> It is 5", 5),
        ("<think>hm</think>Paris", "Paris"),
        *((text, "B") for text in ("The answer is B", "The answer is (B).", "Answer: **B**", r"\boxed{\text{(B)}}")),
        *((rf"\boxed{{{text}}}", 12) for text in ("12°", "€12", "+12", "12 Dollars")),
        ("It is 5 million.", "5 million"),
        ("We meet at 01:00.", "1:00"),
        ("That is 2024-01-05.", "2024-01-05"),
        ("The capital is **Paris**.", "Paris"),
        (r"\boxed{\text{paris}}", "Paris"),
    ],
)
def test_a_right_answer_scores_1(completion, gold):
    assert accuracy([completion], [gold]) == [1.0]


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("", 0),
        ("-5", 5),
        ("5 or 6", 5),
        *(("pages 9-5", gold) for gold in (5, -5)),
        ("1/2^99", 99),
        ("2^{10}", 10),
        (r"\sqrt{2}", 2),
        (r"3\frac{1}{2}", "31/2"),
        ("3 1/2", 0.5),
        (r"\boxed{2 x}", 2),
        (r"\boxed{3 or 4}", 3),
        ("12:00", 0),
        ("1/0", 1),
        (r"\boxed{2\sqrt{3}}", 3),
        (r"\boxed{4} but 5", 5),
        ("9" * 9000, 9),
        ("1e999999999", 1),
        ("1/2^99", "1/2^98"),
        (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}"),
        (r"\boxed{\frac{1}{2^{99}}}", 0),
        ("12:00", "1:00"),
        (r"<think>maybe \boxed{4}</think> It is 5", 4),
        ("<think> let me try 4", 4),
        ("The answer is A, not B", "B"),
        *((text, 2) for text in (r"$2\pi$", r"It is $\frac{\sqrt{3}}{2}$.")),
        ("5", "5 million"),
        (r"\boxed{52_8}", "52_9"),
        (r"\boxed{15\mbox{ cm}^2}", r"15\mbox{ cm}^3"),
        ("2024-05-01", "2024-01-05"),
        ("It is not Paris", "Paris"),
        (r"\boxed{sirap}", "Paris"),
        ("", r"2\sqrt{3}"),
        (r"\boxed{}", "x + 1"),
        (r"\boxed{" * 5000, 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_answer_scores_0(completion, gold):
    assert accuracy([completion], [gold]) == [0.0]


def test_the_gold_is_the_answer_or_else_the_solution():
    assert accuracy(["3"] * 3, Answer=[3, "", None], solution=["4", r"So $\boxed{3}$", None]) == [1, 1, None]
    with pytest.raises(UserError, match="--answer_column"):
        accuracy(["3"], label=[3])


def test_exact_match():
    assert rewards.exact_match([" 007\n", "7", "<think>7</think> 007"], ["007"] * 3) == [1, 0, 1]


def test_format_rewards_score_only_their_format():
    texts = [
        "<think>a\nb</think> c",
        "a</think> c",
        "<think>a</think>",
        "<think><think>a</think> c",
        "c <think></think>c",
    ]
    assert rewards.think_format(texts) == [1, 0, 0, 0, 0]
    assert rewards.regex_format(["A: 1\n", "A: 1 or 2"], r"A: \d") == [1, 0]
    with pytest.raises(UserError, match="no regular expression"):
        rewards.regex_format(["a"], "(")


def test_length_penalties():
    ids = [[0] * length for length in (0, 80, 90, 100)]
    assert rewards.length_penalty(ids, 100) == [0, -0.8, -0.9, -1]
    assert rewards.overlong_penalty(ids, 100) == [0, 0, -0.5, -1]
    assert rewards.overlong_penalty(ids, 100, buffer=40) == [0, -0.5, -0.75, -1]
