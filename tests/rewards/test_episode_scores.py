"""What the Scorer does with multi-turn episodes."""

import threading
from types import SimpleNamespace

import pytest

from rewards import EpisodeInput, RewardInput, Scorer
from sharding import Ranks, UserError

CALL = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 6, "b": 7}}}
PROMPT = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": "6 x 7?"}]
TOOL_TURNS = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "name": "multiply", "content": "42"}]


def episode(answer="42", rewards=None, **fields):
    return EpisodeInput(PROMPT, [*TOOL_TURNS, {"role": "assistant", "content": answer}], rewards or {}, **fields)


def row(*episodes, **fields):
    texts = ["\n".join(message.get("content", "") for message in one.messages) for one in episodes]
    ids = [[5, 6, 7, 7, 7, 7, 7, 8] for _ in episodes]
    return RewardInput("the row's prompt", {"answer": 42}, texts, ids, episodes=list(episodes), **fields)


def scores_of(functions, *rows, **options):
    with Scorer(functions, **{"workers": 0, "has_episodes": True} | options) as scorer:
        scorer.expect(["answer"])
        return scorer.score(rows)


def rewards_of(functions, *rows, **options):
    return [[score.reward for score in scores] for scores in scores_of(functions, *rows, **options).by_row]


def test_a_function_sees_the_whole_conversation_and_the_live_environment():
    seen = {}

    def judge(prompts, completions, completion_ids, sampled_ids, environments):
        seen.update(prompts=prompts, completion_ids=completion_ids, sampled_ids=sampled_ids, environments=environments)
        assert completions == [episode().messages]
        completions[0][1]["content"] = "changed"
        return [1]

    environment = threading.Lock()  # which cannot be copied
    given = row(episode(environment=environment, mask=[True, True, False, False, False, False, False, True]))
    assert rewards_of([judge], given) == [[1]]
    assert seen == {
        "prompts": [PROMPT],
        "completion_ids": given.ids,
        "sampled_ids": [[5, 6, 8]],
        "environments": [environment],
    }
    assert TOOL_TURNS[1]["content"] == "42"


def test_as_text_a_function_gets_all_turns_and_a_built_in_still_judges_the_last_answer():
    def has_it(prompts, completions):
        assert prompts == ["Be exact.\n\n6 x 7?"] * 2
        return ["42" in completion for completion in completions]

    scores = scores_of([has_it, "accuracy"], row(episode("It is unclear."), episode("42")), input_format="text")
    assert [score.by_function for score in scores.by_row[0]] == [
        {"has_it": 1, "accuracy": 0},
        {"has_it": 1, "accuracy": 1},
    ]


@pytest.mark.parametrize(
    ("name", "last_turns", "expected"),
    [
        ("accuracy", [], 0),  # only the tool has said 42
        ("exact_match", [{"role": "assistant", "content": "42"}, {"role": "user", "content": "Sure?"}], 1),
        ("think_format", [{"role": "assistant", "reasoning_content": "Hm.", "content": "42"}], 1),
        ("think_format_reward", [{"role": "assistant", "reasoning_content": "Hm", "content": ""}], 0),
        ("accuracy", [{"role": "assistant", "reasoning_content": "It is 42", "content": "41"}], 0),
    ],
)
def test_a_built_in_reward_judges_the_last_assistant_message(name, last_turns, expected):
    assert rewards_of([name], row(EpisodeInput(PROMPT, [*TOOL_TURNS, *last_turns], {}))) == [[expected]]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("length_penalty", {}),
        ("overlong_penalty", {"buffer": 8}),
        ("soft_overlong_punishment_reward", {"max_completion_len": 10, "soft_punish_cache": 8}),
        ("repetition_penalty_reward", {"ngram_size": 1}),
        ("cosine_scaled_reward", {}),
    ],
)
def test_a_reward_that_reads_tokens_reads_only_the_sampled_ones(name, kwargs):
    masked = row(episode(r"\boxed{42}", mask=[True, True, False, False, False, False, False, True]))
    single_turn = RewardInput("6 x 7?", {"answer": 42}, [r"\boxed{42}"], [[5, 6, 8]])
    options = {"kwargs": kwargs, "max_completion_length": 10}
    assert rewards_of([name], masked, **options) == rewards_of([name], single_turn, **options)
    assert rewards_of([name], masked, **options) != rewards_of([name], row(episode(r"\boxed{42}")), **options)


def test_an_environments_rewards_are_added_to_the_functions_and_need_none():
    rows = [row(episode("42", {"Game": 3}), episode("0", {"Game": 1}), episode("42")), row(), row(episode("0"))]
    scores = scores_of(["accuracy"], *rows, weights=[10], environment_rewards=["Game"])
    assert [[score.reward for score in of_row] for of_row in scores.by_row] == [[13, 1, 12], [], [0]]
    assert scores.by_row[0][2].by_function == {"accuracy": 1, "Game": None}
    assert rewards_of([], *rows, environment_rewards=["Game"]) == [[3, 1, None], [], [None]]
    assert rewards_of(["accuracy"], row(), row()) == [[], []]


def test_an_environment_may_have_a_functions_name():
    scores = scores_of(["accuracy"], row(episode("42", {"accuracy": 5})), environment_rewards=["accuracy"])
    assert scores.by_row[0][0].by_function == {"accuracy": 1, "accuracy_2": 5}


def test_a_retried_episode_keeps_its_own_conversation_and_environment():
    def judge(completions, environments):
        return [
            int(messages[-1]["content"]) * factor for messages, factor in zip(completions, environments, strict=True)
        ]

    episodes = [episode("1", environment=10), episode("x", environment=20), episode("3", environment=30)]
    assert rewards_of([judge], row(*episodes)) == [[10, None, 90]]


def test_a_worker_refuses_only_a_function_that_reads_the_environments():
    live = row(episode(environment=threading.Lock()))
    with pytest.raises(UserError, match=r"reads `environments`.*--reward_workers 0"):
        Scorer([lambda environments: []], workers=1, has_episodes=True)
    with Scorer(
        ["exact_match", lambda answer, **rest: [len(answer) > 1 and rest["environments"][0]]], workers=1
    ) as scorer:
        assert scorer.score([live]).by_row[0][0].reward == 1
        with pytest.raises(UserError, match=r"reads `environments`.*--reward_workers 0"):
            scorer.score([live, live])


def test_without_episodes_a_function_cannot_require_environments():
    with pytest.raises(UserError, match="needs 'environments'"):
        scores_of([lambda environments: []], has_episodes=False)


def test_a_row_is_scored_in_the_rank_that_has_its_environments(two_ranks):
    def score_in_rank():
        ranks = Ranks(True)

        def judge(completions, log_extra, environments=None):
            log_extra("rank", [ranks.rank] * len(completions))
            answers = [int(messages[-1]["content"]) for messages in completions]
            return [answer + (bonus or 0) for answer, bonus in zip(answers, environments or [0] * 9, strict=False)]

        with ranks, Scorer([judge]) as scorer:
            rows = []
            for owner, answers in [(1, "12"), (None, "3"), (0, "4x5"), (1, ""), (None, "6"), (1, "7")]:
                live = 100 if owner == ranks.rank else None
                rows.append(row(*(episode(answer, environment=live) for answer in answers), rank=owner))
            scorer.attach(SimpleNamespace(ranks=ranks))
            by_row = scorer.score(rows).by_row
        return [(score.reward, score.extras.get("rank"), score.failed) for scores in by_row for score in scores]

    expected = [(101, 1, ()), (102, 1, ()), (3, 0, ()), (104, 0, ()), (None, None, ("judge",)), (105, 0, ())]
    assert two_ranks(score_in_rank) == [[*expected, (6, 1, ()), (107, 1, ())]] * 2
