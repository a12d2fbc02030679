"""A number that would hang a run, exhaust its memory or overflow is refused at once, with the limit."""

from dataclasses import fields
from typing import get_args

import pytest

from algos import DPO, GRPO, KTO, PPO, RLOO, SFT, Distill, Evaluate, ReMax, RewardModel
from algos.config.settings import Settings
from sharding import Flag, UserError, launcher_settings

# These are only compared with, or are intervals, so any size is harmless.
UNBOUNDED = {
    *("save_steps", "save_total_limit", "logging_steps", "log_completions_steps", "eval_steps", "eval_chunk_size"),
    *("ref_model_sync_steps", "max_prompt_length", "max_length", "max_sampling_logp_difference"),
}
OWNERS = [GRPO, ReMax, DPO, KTO, PPO, RLOO, SFT, Distill, Evaluate, RewardModel, *Settings.groups().values()]


def numeric_flags(owner):
    return [flag for flag in Flag.of_fields(owner) if flag.help and {flag.type, *get_args(flag.type)} & {int, float}]


def make(owner, **values):
    required = {"model_name_or_path": "m", "dataset_name": "d", "teacher_model_name_or_path": "t"}
    return owner(**{item.name: required[item.name] for item in fields(owner) if item.name in required}, **values)


@pytest.mark.parametrize("owner", [owner for owner in OWNERS if numeric_flags(owner)], ids=lambda owner: owner.__name__)
def test_every_number_that_can_do_harm_has_a_maximum(owner):
    for flag in numeric_flags(owner):
        for value in ("inf", "nan", 10**400):
            with pytest.raises(UserError, match=f"--{flag.name} must be a (whole )?number"):
                make(owner, **{flag.name: value})
        if flag.name not in UNBOUNDED:
            with pytest.raises(UserError, match=rf"--{flag.name} must be (at most|below) \d"):
                make(owner, **{flag.name: "1e308"})


def test_the_flags_without_a_maximum_take_any_size(run):
    huge = dict.fromkeys(UNBOUNDED - {"max_length"}, "1e308")
    found = run(GRPO(num_generations=2, beta=0.1), eval_fraction=0.3, sync_ref_model=True, **huge)
    assert [row["step"] for row in found.metrics] == [0, 1, 1]
    assert run(DPO(max_length="1e308")).metrics[0]["step"] == 1


def test_a_dict_that_holds_itself_is_refused(run):
    cycle = {}
    cycle["self"] = cycle
    with pytest.raises(UserError, match="limit of 100 levels"):
        run(DPO(), chat_template_kwargs=cycle)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"gradient_clipping": 1, "gradient_clipping": 2}', "given twice"), ("[" * 9000, "Cannot read")],
    ids=["repeated key", "deep"],
)
def test_an_unclear_deepspeed_json_is_refused(tmp_path, text, message):
    (tmp_path / "zero.json").write_text(text)
    with pytest.raises(UserError, match=message):
        launcher_settings(str(tmp_path / "zero.json"))
