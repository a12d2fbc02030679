import pytest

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
        ("pages 9-5", 5),
        ("about .5", "1/2"),
        ("0.00001", 1e-05),
        ([{"role": "assistant", "content": "It is 3."}], 3),
    ],
)
def test_right(completion, gold):
    assert accuracy([completion], [gold]) == [1.0]


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("", 0),
        ("-5", 5),
        ("5 or 6", 5),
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
    ],
    ids=lambda value: str(value)[:20],
)
def test_wrong(completion, gold):
    assert accuracy([completion], [gold]) == [0.0]


@pytest.mark.parametrize("gold", [r"2\sqrt{3}", "Paris", None, "3 or 4"])
def test_a_gold_that_is_no_number_is_refused(gold):
    with pytest.raises(UserError, match="compares numbers"):
        accuracy(["3"], [gold])
