"""`accuracy` takes one answer from a completion, in the ways that models give it, and never rewards a hedge."""

import itertools
import random

import pytest

from rewards import accuracy

# Golds of which no two are the same answer.
LETTERS = ["A", "B", "C", "D", "I"]
NUMBERS = ["2", "3", "5", "-5", "12", "35", "0.35", "1/2", "3000000"]
UNITS = ["7 cm", "7 km", "7 cm^2", "7 kg", "8 km/h", "9%", "$11"]
WORDS = ["Rome", "Lisbon", "New York", "yes", "no"]
FORMULAS = [r"2\pi", r"\sqrt{3}", "x + 1"]
GOLDS = LETTERS + NUMBERS + UNITS + WORDS + FORMULAS

FORMS = [
    "{}",
    "It is {}.",
    "The answer is {}.",
    "**Answer:** {}",
    "Final answer: **{}**",
    r"\boxed{{{}}}",
    r"So we get $\boxed{{\text{{{}}}}}$.",
    "<answer>{}</answer>",
    "#### {}",
]
HEDGES = [
    "{} or {}",
    "either {} or {}",
    "{}, or maybe {}",
    "{} (or {})",
    "{}, {}",
    "{} and {}",
    "{} or perhaps it is {}",
]


def scoring(completion, golds=GOLDS, **columns):
    """Those of `golds` for which the completion scores."""
    columns = {name: [value] * len(golds) for name, value in columns.items()}
    scores = accuracy([completion] * len(golds), golds, **columns)
    return [gold for gold, score in zip(golds, scores, strict=True) if score == 1]


def test_no_completion_scores_for_two_different_golds():
    rng = random.Random(0)
    joints = [" ", "\n", ". ", ", ", " or ", " and ", " but ", ") ", ". Wait, ", " because ", ", not ", " = ", ": "]
    scored = 0
    for _ in range(300):
        parts = [rng.choice(FORMS).format(rng.choice(GOLDS)) for _ in range(rng.randint(1, 4))]
        completion = "".join(part + rng.choice(joints) for part in parts[:-1]) + parts[-1]
        golds = scoring(completion)
        assert len(golds) <= 1, (completion, golds)
        scored += len(golds)
    assert scored > 75  # a reward that gave 0 to everything would have the property too


@pytest.mark.parametrize("form", FORMS)
def test_an_answer_in_any_form_scores_for_its_gold_alone(form):
    assert {gold: scoring(form.format(gold)) for gold in GOLDS} == {gold: [gold] for gold in GOLDS}


@pytest.mark.parametrize("golds", [LETTERS[:3], NUMBERS[1:4], UNITS[:3], WORDS[:2], WORDS[3:], FORMULAS[:2]], ids=str)
def test_two_answers_score_for_neither(golds):
    pairs = list(itertools.permutations(golds, 2))
    hedges = [form.format(hedge.format(*pair)) for form in FORMS for hedge in HEDGES for pair in pairs]
    hedges += [
        first.format(pair[0]) + joint + second.format(pair[1])
        for first, second in itertools.product(FORMS[2:], repeat=2)
        for joint in (" or ", "\n")
        for pair in pairs[:1]
        if "Final" not in second or "Final" in first  # a final answer may follow another
        if "####" not in first or joint != "\n"  # that is a Markdown heading
    ]
    assert [hedge for hedge in hedges if scoring(hedge, golds)] == []


@pytest.mark.parametrize(
    "completion",
    [
        "Maybe it is A) or it is B) or it is C) or it is D)",
        "A) B) C) D)",
        "A\nB\nC\nD",
        "A B C D",
        "ABCD",
        "(A) (B) (C) (D)",
        "Answer: A/B",
        "Answer:\nA) Rome\nB) Lisbon\nC) Oslo\nD) Bern",
        "A. Rome\nB. Lisbon\nC. Oslo\nD. Bern",
        "The answer is A) Rome or B) Lisbon.",
        "The answer is A. B. C. D.",
        "The answer is B, but it could also be C.",
        "The answer is B. C is also correct.",
        "The answer is B. Or C.",
        "It could be A. It could be B.",
        "A is correct. B is correct.",
        "I choose A. I choose B.",
        "The answer is A. Actually the answer is B. Actually the answer is C.",
        r"\boxed{A) Rome, B) Lisbon}",
        "<answer>A. Rome\nB. Lisbon</answer>",
        "The answer is not B.",
        "The answer cannot be B.",
        "I don't think the answer is B.",
        "B is wrong.",
        "The answer is B (C is correct)",
        "The answer is B (incorrect; C is right)",
        "The answer is B (C is also correct) (D is also correct)",
        "<answer>B (C is also correct)</answer>",
        "The answer is B (this is wrong)",
        "The answer is A city on the Tagus.",
        "A dog ate my homework.",
        "I do not know.",
        "The answer is I do not know.",
        "It has vitamin C.",
        "<think>The answer is B.",
    ],
)
def test_no_letter_scores_without_one_choice(completion):
    assert scoring(completion, LETTERS) == []


def test_only_the_chosen_letter_scores_after_the_options_are_listed():
    assert scoring("Options: A) Rome, B) Lisbon. The answer is B.", LETTERS) == ["B"]


@pytest.mark.parametrize(
    "completion",
    [
        "**Answer:** B",
        "ANSWER: $B$",
        "The answer is B. Lisbon",
        "<answer>B. Lisbon</answer>",
        "The answer is B because it lies on the Tagus.",
        "**Answer**: (B) Lisbon",
        "### Final Answer\n\n**B. Lisbon**",
        "The correct option is B: Lisbon",
        "The correct answer is option B.",
        "The correct answer is:\n\nB) Lisbon",
        "The best answer is [B].",
        "the answer is (b)",
        '{"answer": "B"}',
        r"The final answer is $\boxed{\textbf{(B)}\ 12}$. I hope it is correct.",
        r"The answer is 12, so \boxed{B}",
        "The answer is B, not A.",
        "The answer is B. A city on the Tagus is what we need.",
        "The answer is B. Option A is wrong, and so are C and D.",
        "The answer is B since A, C and D are not in Portugal.",
        "Answer: B\n\nExplanation:\nA) Rome is in Italy.\nC) Oslo is in Norway.",
        "A) Rome is in Italy.\nB) Lisbon is in Portugal.\nSo B is correct.",
        "The answer is A. Wait, Rome is in Italy. The answer is B.",
        "B) Lisbon",
        "B. Lisbon\n\nIt has been the capital since 1255.",
        "I would go with B.",
        "So it's B.",
        "I'd answer B here.",
        "<think>A or C?</think>B",
    ],
)
def test_a_letter_scores_as_models_write_it(completion):
    assert scoring(completion, LETTERS) == ["B"]


@pytest.mark.parametrize(
    "completion",
    [
        r"\boxed{x=3 \text{ or } x=5}",
        r"\boxed{x != 5}",
        *(rf"\boxed{{x {relation} 5}}" for relation in (r"\neq", "≠", ">=", "<=", "<", r"\geq", r"\not=")),
        *(rf"\boxed{{x=3 {joint} x=5}}" for joint in (",", ";", r"\lor", r"\quad", "/", r"\\", "and", "|")),
        *(rf"\boxed{{{inside}}}" for inside in (r"\pm 5", r"5 \pm 3", "3-5", "[3, 5]", "3 = 5", r"3 \approx 5", "5!")),
        *(rf"\boxed{{{inside}}}" for inside in (r"\text{not } 5", r"5 \text{ or more}", "3 5", "5x", "5 + ?")),
        r"\boxed{3} \boxed{5}",
        r"\boxed{5} or 3",
        r"\boxed{5} apples or 3 apples",
        r"3 or \boxed{5}",
        r"x = 3 or x = \boxed{5}",
        r"between 3 and \boxed{5}",
        r"\boxed{5}, 3",
        r"\boxed{5} \pm 1",
        r"\boxed{5}, though it might be 3.",
        r"It is not \boxed{5}.",
        r"\boxed{5} is wrong.",
        r"\boxed{3}. The answer is 5.",
        r"<answer>3</answer> \boxed{5}",
        "<answer>3</answer><answer>5",
        *("1 2 3 4 5", "1, 2, 3, 4, 5", "3\n4\n5", "- 3\n- 5", "3; 5", "3 to 5", "3-5", "3 - 5", "3...5", "3 (5)"),
        *("It is between 3 and 5.", "x = 3 or x = 5", "Maybe 3, maybe 5.", "It could be 3. It could be 5."),
        *(f"It is {bound} 5." for bound in ("not", "at least", "more than", "under", "±", "+/-", "negative", "twice")),
        *(f"The answer is {bound} 5." for bound in ("not", "at most", "a multiple of", ">", "anything but")),
        *(f"The answer is 5 {rest}." for rest in ("or so", "or less", "squared", "and a half", "to 7", "+ x")),
        "It isn't 5.",
        "It is 3. It is 5.",
        "The answer is 5. No wait, it is 3.",
        r"\boxed{3 \text{ or } 5 \text{ or } 5.0}",
        "The answer is 5 if n is even, else 3.",
        r"\boxed{5} and/or 3",
        r"-\boxed{5}",
        "Is it 3? Is it 5?",
        "The answer is 5 (this is wrong)",
        "The answer is 3 quarters of the cake.",
        "2 + 3",
        r"\boxed{1 \times 5}",
    ],
)
def test_no_number_scores_without_one_value(completion):
    assert scoring(completion, ["3", "5"]) == []


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("The area is 12 cm^2.", ["12", "12 cm²", "12 square centimetres"], ["2", "12 cm", "12 cm^3", "12 m^2"]),
        (r"The volume is $12\,\text{m}^{3}$.", ["12", "12 cubic meters"], ["3", "12 m"]),
        ("It falls at 9.8 m/s^2", ["9.8", "9.8 m/s²"], ["2", "9.8 m/s"]),
        ("It falls at 9.8 m s^-2.", ["9.8"], ["2", "-2"]),
        ("It gives 44 g of CO2.", ["44", "44 grams"], ["2", "44 kg"]),
        ("He ran 500m.", ["500", "500 m"], ["500 km"]),
        ("It costs 3 million.", ["3000000", "3 million", "3e6"], ["3", "3 billion"]),
        ("It costs $2.5 billion a year.", ["2,500,000,000"], ["2.5"]),
        ("It costs $3M.", ["3000000"], ["3"]),
        (r"\boxed{3 \text{ million}}", ["3000000"], ["3"]),
        (r"\boxed{3} million", ["3000000"], ["3"]),
        ("She has 2 hundred thousand.", ["200000"], ["2", "200"]),
        ("He buys 3 dozen eggs.", ["36"], ["3"]),
        (r"It is 3 \times 10^6.", ["3000000"], ["3", "6", "1000000"]),
        (r"\boxed{12\text{ km}}", ["12", "12 kilometers"], ["12 cm", "12 kg", "12 km/h", "12000 m"]),
        (r"\boxed{12} km", ["12", "12 km"], ["12 cm"]),
        (r"\boxed{12}", ["12", "12 cm", r"12^\circ", r"\$12", "12%"], ["12 million", "12x"]),
        (r"\boxed{2\pi \text{ cm}}", [r"2\pi", r"2\pi\text{ cm}"], [r"2\pi \text{ km}", "2"]),
        ("It is 60 miles per hour.", ["60", "60 mph"], ["60 km/h"]),
        ("It is 20°C.", ["20", r"20^\circ\text{C}"], ["20°F"]),
        ("It is 12 cents.", ["12"], ["$12"]),
        ("There are 12 apples left.", ["12", "12 apples"], ["12 pears"]),
        ("We meet at 1:00 pm.", ["1:00", "1:00 PM"], ["1:00 am", "0", "1"]),
        (r"\boxed{0.35\%}", ["0.35%", "0.0035"], ["0.35", "35%"]),
        ("It is 0.35 percent.", ["0.35%"], ["0.35"]),
        (r"\boxed{35\%}", ["35%", "35"], ["0.35", "0.35%"]),
        (r"\boxed{0.35}", ["0.35", "35%"], ["0.35%", "35"]),
    ],
)
def test_units_scales_and_percent_signs_are_part_of_the_answer(completion, right, wrong):
    assert scoring(completion, right + wrong) == right


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("She has 16 - 3 - 4 = 9 eggs left.\nSo she makes 9 * $2 = $18 a day.", "18"),
        ("So she makes **$18** every day.\n\nI hope this is helpful!", "18"),
        ("The answer is 18. She sells 9 eggs at $2 each.", "18"),
        ("The answer is 18 (9 * 2).", "18"),
        ("The answer is 9 eggs * $2 = $18.", "18"),
        ("Answer: 16 - 7 = 9 eggs are left. They bring 9 * 2 = 18 dollars.", "18"),
        ("Answer: Let's think step by step.\n1. She has 9 eggs.\n2. She makes $18.", "18"),
        ("#### Step 1\nShe has 9 eggs.\n#### Final Answer\nShe makes $18.", "18"),
        ("\\[\n9 \\times 2 = 18\n\\]\n**Final Answer:**\n\\[\n\\boxed{18}\n\\]", "18"),
        (r"I put the answer in \boxed{}. It is \boxed{18}.", "18"),
        (r"<answer>She makes $\boxed{18}$.</answer>", "18"),
        (r"It could be 17 or 18. Only one is even, so \boxed{18}.", "18"),
        (r"\boxed{16}. Wait, I made a mistake. \boxed{18}", "18"),
        (r"She has \boxed{9} eggs. Final answer: \boxed{18}", "18"),
        (r"Not \boxed{16} but \boxed{18}.", "18"),
        ("#### 42 " + "x" * 400, "42"),
        ("After 3 days, 5 apples remain.", "5"),
        ("She makes 9 eggs * $2 = $18 at the farmer\N{RIGHT SINGLE QUOTATION MARK}s market.", "18"),
        ("So 25 - 8 = 17 oranges are good.", "17"),
        ("It is half as long as 6 feet, or 6/2 = 3 feet.", "3"),
        ("She needs $26 because 200 minus 174 equals 26.", "26"),
        ("Each correct answer is 2 points, so he has 10.", "10"),
        ("She leaves a 20% tip.", "20"),
        (r"It is $\boxed{3} \pmod{7}$ for all $n \ge 5$.", "3"),
        ("The answer is $2m$.", "2m"),
        ("They need at least 5 buses.", "5"),
        ("So 2x = 10, or x = 5.", "5"),
        ("The answer is 5!", "5"),
        ("It takes 120 minutes, or 2 hours.", "2"),
        (r"\boxed{\frac{1}{3}}, or about 0.33", "1/3"),
        (r"\boxed{\frac{1}{3} \approx 0.33}", "1/3"),
        (r"\boxed{0.5} or 50%", "1/2"),
        (r"\boxed{\frac{1}{2}} = \boxed{0.5}", "0.5"),
        (r"\boxed{x=3 \text{ or } x=5}", "3, 5"),
        (r"The roots are \boxed{5} and \boxed{3}.", "3, 5"),
        ("The answer is 3 and 5.", r"\{3, 5\}"),
        ("The answer is A and C.", "A, C"),
        (r"\boxed{x \neq 5}", r"x \ne 5"),
        (r"\boxed{[3, 5)}", "[3,5)"),
        (r"\boxed{3 \le x < 5}", r"3 \leq x < 5"),
        (r"\boxed{1 \pm \sqrt{2}}", r"1+\sqrt2, 1-\sqrt2"),
        (r"\boxed{5}", "x = 5"),
        (r"\boxed{2x + 3}", "y = 2x + 3"),
        (r"\boxed{1.414214}", r"\sqrt{2}"),
        ("The answer is Lisbon. It has 500,000 people.", "Lisbon"),
        ("The answer is red. It has 3 shades.", "red"),
        ("The answer is simple. We add 3 and 4, and get 7.", "7"),
        ("Since 1255 the capital is Lisbon.", "Lisbon"),
        ("The answer is the Nile, which is in Africa.", "Nile"),
        ("The answer is Apollo 11.", "Apollo 11"),
        ("Answer: J. K. Rowling", "J. K. Rowling"),
        ("The answer is St. Louis.", "St. Louis"),
        ("<answer>Love is blind</answer>", "love is blind"),
        ("4 is divisible by 2, so it is even.", "even"),
        ("Yes, 7 is a prime.", "yes"),
        ("The answer is yes, it is.", "yes"),
        ("答案是 18。", "18"),
        (r"\boxed{\text{里斯本}}", "里斯本"),
    ],
    ids=lambda value: value[:30],
)
def test_ordinary_right_answers_score(completion, gold):
    assert accuracy([completion], [gold]) == [1]


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        (r"\boxed{y = 5}", "x = 5"),
        (r"\boxed{0}", "5x - 7y + 4 = 0"),
        (r"\boxed{3}", "3, 5"),
        (r"\boxed{3, 5, 7}", "3, 5"),
        (r"\boxed{(5, 3)}", "(3, 5)"),
        (r"\boxed{y = \sqrt{2} \text{ or } z = \sqrt{3}}", r"\sqrt{3}"),
        (r"\boxed{x \ne \sqrt{3}}", r"\sqrt{3}"),
        (r"\boxed{?? \frac{1}{2} ??}", "1/2"),
        (r"\boxed{(3, 5)}", "5, 3"),
        (r"\boxed{52_8} or \boxed{52_9}", "52_9"),
        (r"\boxed{(3, 5)}", r"\{3, 5\}"),
        (r"\boxed{\pi r^2}", r"\pi r^2 h"),
        (r"\boxed{\frac{1}{2}}", r"\frac{1}{2} mv^2"),
        ("The answer is blue. It has 3 shades.", "3"),
        ("The answer is Apollo 11.", "11"),
        ("The answer is E. faecalis", "E. coli"),
        ("Justice is blind", "Love is blind"),
        ("The answer is Rome. It could also be Lisbon.", "Rome"),
        ("Maybe it is Rome. Maybe it is Lisbon.", "Lisbon"),
        ("We meet at 1:00 or 2:00.", "2:00"),
    ],
)
def test_part_of_an_answer_does_not_score(completion, gold):
    assert accuracy([completion], [gold]) == [0]


def test_a_scale_that_the_question_asks_for_is_a_unit():
    question = [{"role": "user", "content": "How many dozens of eggs does she eat?"}]
    assert scoring(r"She eats \boxed{7} dozen eggs.", ["7", "84"], prompts=question) == ["7"]
    assert scoring("She eats 7 dozen eggs.", ["7", "84"], prompts="How many eggs does she eat?") == ["84"]


@pytest.mark.parametrize("gold", ["B", "Lisbon"])
def test_a_choices_letter_and_its_text_count_alike(gold):
    right = ["B", "Lisbon", "The capital is Lisbon.", "B. Lisbon", r"\boxed{\text{lisbon}}", "B. It is on the Tagus."]
    wrong = ["A", "Rome", "B. Rome", "A. Lisbon", "The answer is B) Oslo", "Rome or Lisbon", "E", "Porto"]
    count = len(right + wrong)
    scores = accuracy(right + wrong, [gold] * count, choices=[["Rome", "Lisbon", "Oslo", "Bern"]] * count)
    assert scores == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("completion", "choices", "letters"),
    [
        ("The answer is 12.", ["6", "12", "18"], ["B"]),
        ("The answer is 12.", ["12 cm", "12 km", "18 km"], []),
        ("The answer is C) A and B", ["Rome", "Lisbon", "A and B"], ["C"]),
        ("The answer is A", ["B", "A", "O"], ["A"]),
        ("Answer: The sky is blue.", ["The sea is blue.", "The sky is blue.", "Neither"], ["B"]),
    ],
)
def test_a_completion_names_at_most_one_choice(completion, choices, letters):
    assert scoring(completion, LETTERS[:3], choices=choices) == letters


@pytest.mark.parametrize(
    "piece", ["1 ", "1, ", "$", "{", "(", "A) ", "answer is ", "<answer>", r"\text{", "or ", "*a", "\n "]
)
def test_a_completion_that_loops_is_scored(piece):
    assert accuracy([piece * 5000], ["7"]) == [0]
