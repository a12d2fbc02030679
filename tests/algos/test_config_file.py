"""A `--config` file means what the same words mean on the command line, and has limits."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import algos
from algos import DPO, GRPO, flag
from algos.config.command_line import parse
from algos.config.settings import Settings
from algos.outputs.config_yaml import RunConfig
from sharding import UserError

FORMAT_1_HEADER = (
    "# Written by policy-zoo. --config on this file repeats the run.\n# It began at 2026-01-01T00:00:00.\n"
)


def flags_from(path, algorithm=GRPO, arguments=()):
    values = {"model_name_or_path": "m", "dataset_name": "d"} | parse(algorithm, ["--config", str(path), *arguments])
    own = {item.name: values.pop(item.name) for item in fields(algorithm) if item.name in values}
    return Settings.from_flags(values).flag_values() | asdict(algorithm(**own))


@pytest.fixture
def load(tmp_path):
    def load(text, algorithm=GRPO, arguments=()):
        (tmp_path / "run.yaml").write_text(text)
        return flags_from(tmp_path / "run.yaml", algorithm, arguments)

    return load


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("max_steps", "010", 10),
        ("max_steps", "1_000", 1000),
        ("max_steps", "1e3", 1000),
        ("seed", "9007199254740993", 9007199254740993),
        ("learning_rate", "1e-6", 1e-6),
        ("learning_rate", "!!float 1e-6", 1e-6),
        ("reward_weights", "[010, .5]", [10, 0.5]),
        ("bf16", "off", False),
        ("bf16", "Yes", True),
        ("eval_strategy", "no", "no"),
        ("scale_rewards", "off", "none"),
        ("resume_from_checkpoint", "no", None),
        ("run_name", "null", None),
        ("dataset_name", "2024", "2024"),
        ("lora_target_modules", "[0, 010, on]", ["0", "010", "on"]),
        *(("run_name", text, text) for text in ["007", "1.10", "1:30", "no", "on", "true", "1e5", "2024-01-05", "="]),
        (
            "reward_kwargs",
            "{a: 010, b: 1e-6, c: 1:30, d: 2024-01-05, e: 'no', f: false, on: [1_000, '7', ~]}",
            {"a": 10, "b": 1e-6, "c": "1:30", "d": "2024-01-05", "e": "no", "f": False, "on": [1000, "7", None]},
        ),
    ],
    ids=str,
)
def test_a_value_is_read_as_it_was_meant(load, name, written, value):
    assert load(f"{name}: {written}\n")[name] == value


def test_no_inside_a_mapping_is_false_with_a_warning(load):
    with pytest.warns(UserWarning, match="line 1: no is read as a boolean"):
        assert load("chat_template_kwargs: {enable_thinking: no}\n")["chat_template_kwargs"] == {
            "enable_thinking": False
        }


def test_an_algorithms_untyped_flag_gets_a_number(load):
    @dataclass(kw_only=True)
    class Untyped(DPO):
        margin: Any = flag(None, "A number or a name")

    assert load("margin: 010\n", Untyped)["margin"] == 10


def multiplying_aliases(first, form):
    levels = [f"  a{level}: &a{level} " + form % ", ".join([f"*a{level - 1}"] * 9) for level in range(1, 7)]
    return "\n".join(["reward_kwargs:", f"  a0: &a0 {first}", *levels])


REFUSED = {
    "repeated key": ("max_steps: 1\nseed: 2\nmax_steps: 3\n", "line 3: 'max_steps' is given twice, first on line 1"),
    "repeated inner key": ("reward_kwargs:\n  a:\n  - {b: 1, 'b': 2}\n", "'b' is given twice"),
    "repeated spelling": ("max_steps: 1\nmax-steps: 3\n", "max_steps is given twice"),
    "repeated JSON key": ("""reward_kwargs: '{"a": {"b": 1, "b": 2}}'\n""", "'b' is given twice"),
    "base 60": ("ddp_timeout: 1:30\n", "a whole number, not '1:30'"),
    "infinity": ("max_grad_norm: .inf\n", "must be a number"),
    "long number": (f"seed: {'9' * 5000}\n", "cannot be read as int"),
    "large number": (f"seed: {'9' * 400}\n", "must be a whole number"),
    "tag": ("reward_kwargs: {a: !!binary AAAA}\n", "the tag binary"),
    "just too deep": ("reward_kwargs: " + "{a: " * 101 + "1" + "}" * 101, "limit of 100 levels"),
    "deep": ("reward_funcs: " + "[" * 5000 + "]" * 5000, "limit of 100 levels"),
    "deep by aliases": (
        "reward_funcs:\n- &a0 []\n" + "".join(f"- &a{level + 1} [*a{level}]\n" for level in range(200)),
        "limit of 100 levels",
    ),
    "cycle": ("reward_funcs: &a [*a]\n", "inside the value that it stands for"),
    "aliases": (multiplying_aliases("[x]", "[%s]"), "limit of 100,000 values"),
    "merges": (multiplying_aliases("{x: 1}", "{<<: [%s]}"), "limit of 100,000 values"),
    "aliases of a long text": (f"reward_funcs: [&a {'x' * 20_000}{', *a' * 100}]", "1,048,576 characters"),
    "large": ("seed: 1\n#" + "x" * 2**20, "limit of 1,048,576 bytes"),
    "no-break space": ("seed:\xa01\nbeta: 2\n", "no-break spaces"),
    "syntax": ("seed: 1\n\tbeta: 2\n", r"line 2: found character '\\t'"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_unclear_or_unbounded_file_is_refused(load, case):
    text, message = REFUSED[case]
    with pytest.raises(UserError, match=message) as error:
        load(text)
    assert len(str(error.value)) < 500


def test_a_value_may_be_nested_up_to_the_limit(load):
    assert str(load("reward_kwargs: " + "{a: " * 100 + "1" + "}" * 100)["reward_kwargs"]).count("{") == 100


def test_a_key_may_be_repeated_with_the_same_value(load):
    assert load("seed: 3\nbf16: true\nseed: 3\n")["seed"] == 3


def test_anchors_and_merge_keys_work(load):
    found = load(
        "<<: {seed: 1, run_name: 007}\nseed: 2\nsave_steps: &every 50\neval_steps: *every\n"
        "reward_kwargs: &shared {a: 1, b: 2}\nchat_template_kwargs: {<<: *shared, b: 3}\n"
    )
    assert (found["seed"], found["save_steps"], found["eval_steps"]) == (2, 50, 50)
    assert (found["chat_template_kwargs"], found["run_name"]) == ({"a": 1, "b": 3}, "007")


LOOKALIKES = st.sampled_from(["1e5", "1e-6", "08", "010", "0o7", "-.5", "1_0", "1:30", "no", "y", "null", "<<", "="])
SCALARS = LOOKALIKES | st.text("01e.-_x:", max_size=4) | st.floats(allow_nan=False) | st.integers() | st.booleans()


@given(name=LOOKALIKES, kwargs=st.dictionaries(LOOKALIKES, SCALARS | st.lists(SCALARS | st.none(), max_size=3)))
def test_a_config_that_a_run_wrote_loads_to_the_same_values(tmp_path_factory, name, kwargs):
    values = {"run_name": name, "reward_kwargs": kwargs}
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    RunConfig(values, []).write(path, "now")
    assert yaml.safe_load(path.read_text()) == values
    for text in (path.read_text(), FORMAT_1_HEADER + yaml.safe_dump(values)):
        path.write_text(text)
        assert parse(GRPO, ["--config", str(path)]) == values


def test_the_released_configs_load_to_the_same_values():
    paths = sorted(Path(__file__).parents[1].glob("**/format_1/**/run/config.yaml"))
    assert len(paths) >= 4
    for path in paths:
        released = yaml.safe_load(path.read_text())
        algorithm = getattr(algos, released.pop("algorithm"))
        assert parse(algorithm, ["--config", str(path)]) == released
