"""Code and commands that were written for the release still fit. Additions are fine; nothing may go or change."""

from pkgutil import resolve_name

import pytest

from tests.released import interface
from tests.released.curves import assert_released_curve
from tests.released.tools import HERE, assert_none, read_json, users_folder

EXPORTED = read_json(HERE / "stored/interface/exported.json")
HANDED = read_json(HERE / "stored/interface/handed_to_plugins.json")
FLAGS = read_json(HERE / "stored/interface/flags.json")
DEFAULTS = read_json(HERE / "stored/interface/defaults.json")

# Changed on purpose since the release: None sizes them for a GPU. On a CPU they still come to 2048 and 128, which the
# stored `setup.options` holds them to.
CHANGED_DEFAULTS = {"max_tokens_per_microbatch": None, "max_sequences_in_flight": None}

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def parameter_breaks(found, released, where):
    """Describe each way in which a call that fitted the `released` parameters does not fit those `found`."""
    by_name = {parameter["name"]: parameter for parameter in found}
    for place, old in enumerate(released):
        name = old["name"]
        if old["kind"] in VARIADIC:
            if not any(parameter["kind"] == old["kind"] for parameter in found):
                yield f"{where} has lost its variadic {name}"
        elif name not in by_name:
            yield f"{where} has lost its parameter {name}"
        elif old["kind"] in POSITIONAL and found.index(by_name[name]) != place:
            yield f"{where} has moved its parameter {name}"
        elif by_name[name]["kind"] not in (old["kind"], "POSITIONAL_OR_KEYWORD"):
            yield f"{where} takes {name} as {by_name[name]['kind']}"
        elif "default" in old and by_name[name].get("default", "<required>") != old["default"]:
            yield f"{where} has changed the default of {name}"
    old_names = {parameter["name"] for parameter in released}
    for name, parameter in by_name.items():
        if name not in old_names and "default" not in parameter and parameter["kind"] not in VARIADIC:
            yield f"{where} has a new required parameter {name}"


def class_breaks(found, released, where):
    for base in set(released["bases"]) - set(found["bases"]):
        yield f"{where} is no longer a {base}"
    for method in set(found["abstract"]) - set(released["abstract"]):
        yield f"{where} has a new abstract method {method}"
    if [name for name in found["fields"] if name in released["fields"]] != list(released["fields"]):
        yield f"{where} has lost or reordered fields"
    for name, field in released["fields"].items():
        if "default" in field and found["fields"].get(name) != field:
            yield f"{where} has changed the default of {name}"


def breaks(value, released, where):
    found = interface.describe(value)
    if not released.keys() <= found.keys():
        yield f"{where} was {released} and is now {value!r}"
    elif "parameters" in released:
        yield from parameter_breaks(found["parameters"], released["parameters"], where)
    elif "bases" in released:
        yield from class_breaks(found, released, where)
    elif "value" in released:
        yield from value_breaks(found["value"], released["value"], where)


def value_breaks(found, released, where):
    """Exact, as a default such as 1e-8 is smaller than any tolerance. A dict may have gained keys."""
    if isinstance(released, dict) and isinstance(found, dict):
        for key, value in released.items():
            yield from value_breaks(found.get(key, "<gone>"), value, f"{where}[{key!r}]")
    elif found != released:
        yield f"{where} was {released!r} and is now {found!r}"


def member_breaks(owner, released_members, where):
    for name, released in released_members.items():
        if hasattr(owner, name):
            yield from breaks(getattr(owner, name), released, f"{where}.{name}")
        else:
            yield f"{where}.{name} is gone"


def flag_breaks(found, released, where):
    for key in ("nargs", "const", "default"):
        yield from value_breaks(found[key], released[key], f"{where}'s {key}")
    if found["required"] and not released["required"]:
        yield f"{where} is now required"
    if found["choices"] and not (released["choices"] and set(released["choices"]) <= set(found["choices"])):
        yield f"{where} now takes only {found['choices']}"
    for other in set(released["same_setting"]) - set(found["same_setting"]):
        yield f"{where} and {other} are no longer one setting"


@pytest.fixture(scope="module")
def live_objects(tmp_path_factory):
    with users_folder(tmp_path_factory.mktemp("plugins")):
        return interface.live_objects()


@pytest.mark.parametrize("name", EXPORTED)
def test_an_exported_name_keeps_its_signature_and_members(name):
    exported = interface.exported_names()
    assert name in exported
    assert_none(breaks(exported[name], EXPORTED[name]["itself"], name))
    assert_none(member_breaks(exported[name], EXPORTED[name]["members"], name))


@pytest.mark.parametrize("name", HANDED)
def test_what_a_plugin_is_handed_keeps_its_members(name, live_objects):
    assert_none(member_breaks(live_objects[name], HANDED[name], name))


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags_and_their_aliases(command):
    found = interface.describe_flags(interface.parser_actions(command))
    released = FLAGS[command]["flags"]
    names = [*released, *FLAGS[command]["trl_only"]]
    assert [name for name in names if name not in found] == []
    assert [name for name in found if found[name]["required"] and name not in released] == []
    assert_none(problem for name in released for problem in flag_breaks(found[name], released[name], name))


@pytest.mark.parametrize("command", DEFAULTS)
def test_a_training_command_keeps_its_defaults(command, tmp_path):
    with users_folder(tmp_path):
        found = interface.default_settings(command)
    assert_none(value_breaks(found, DEFAULTS[command] | CHANGED_DEFAULTS, "config.yaml"))


def test_the_released_examples_still_plug_in_and_give_the_released_metrics(tmp_path):
    assert_released_curve("released_examples", tmp_path)


def signature_breaks(function):
    released = interface.describe(lambda a, b=1, *, c=1e-8: None)
    return list(breaks(function, released, "function"))


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, b=1, *, c=1e-8: None, id="renamed"),
        pytest.param(lambda a, new=0, b=1, *, c=1e-8: None, id="moved"),
        pytest.param(lambda a, *, b=1, c=1e-8: None, id="keyword only"),
        pytest.param(lambda a, b=1, *, c=1e-7: None, id="other default"),
        pytest.param(lambda a, b, *, c=1e-8: None, id="no default"),
        pytest.param(lambda a, b=1, *, c=1e-8, new: None, id="new and required"),
        pytest.param(None, id="no function"),
    ],
)
def test_the_signature_check_finds_a_break(function):
    assert signature_breaks(function)


def test_the_signature_check_allows_additions():
    assert not signature_breaks(lambda a=0, b=1, new=2, c=1e-8, **more: None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("sharding.launch.ranks:Ranks", "sharding:Ranks"),
        ("sharding.models.model:Model", "sharding:PreparedModel"),
        ("sharding.models.unplaced:Unplaced", "sharding:UnshardedModel"),
        ("rewards.attempts:Attempts", "rewards:RewardInput"),
        ("rewards.attempts:Progress", "rewards:TrainingProgress"),
        ("rollout.data.rows:Layout", "rollout:ColumnLayout"),
        ("rollout.options:Options", "rollout:RolloutOptions"),
    ],
)
def test_a_class_that_a_plugin_is_handed_imports_from_where_it_was(old, new):
    assert resolve_name(old) is resolve_name(new)
