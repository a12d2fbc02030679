"""Write this folder's expected values with the code of the release, 81589a8. From the repository's root:

    git worktree add --detach ../release 81589a8
    PYTHONPATH=../release:. python -P -m tests.released.record curves format_1 other_tokens interface

Run it to pin more of the release, and never to make a failing test pass. It refuses any other code.
"""

import argparse
import dataclasses
import inspect
import json
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

import algos
from algos import DPO, GRPO, Callback, Step, train
from tests.released import curves, interface
from tests.released.tools import HERE, read_json, read_lines, run_command, users_folder

RELEASE = "81589a8"

COMMON_SETTINGS = {
    "model": "model",
    "dataset": "rows.jsonl",
    "reward_funcs": ["tests.released.plugins.spread"],
    "reward_workers": 0,
    "num_generations": 3,
    "max_completion_length": 8,
    "prompts_per_step": 2,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,
    "use_cpu": True,
    "disable_tqdm": True,
    "write_report": False,
}
# The step after which each is stopped, and its own settings. The seeds are chosen as in curves.py.
STOPPED_RUNS = {
    "lora": (2, {"max_steps": 4, "beta": 0.1, "lora_r": 2, "seed": 4}),
    "reused_samples": (4, {"max_steps": 7, "beta": 0.1, "num_iterations": 3, "seed": 1}),
    "sampled_ahead": (2, {"max_steps": 5, "max_staleness": 1, "rollout": "tests.released.plugins:RemoteCopy"}),
}

# Its turn end is not the EOS, and a line break follows it.
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
    "{{ '<pad>\\n' }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{}"}]}
ODD_PAIRS = [
    {"prompt": "a", "chosen": "b", "rejected": "c", "choices": ["b", "c"], "history": [["d", "e"]]},
    {"prompt": "What is [assistant]", "chosen": "b", "rejected": "c"},
    {"prompt": "f", "chosen": [CALL, {"role": "tool", "content": "g"}, CALL], "rejected": "h"},
]
PAIR_SETTINGS = {name: COMMON_SETTINGS[name] for name in ("model", "prompts_per_step", "use_cpu", "write_report")}
OTHER_TOKENS = {
    "pairs": (DPO, PAIR_SETTINGS | {"dataset": "odd.jsonl", "chat_template": TEMPLATE}),
    "samples": (GRPO, COMMON_SETTINGS | {"chat_template": TEMPLATE}),
}


class StopAfter(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, metrics):
        if metrics["step"] == self.step:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as folder, users_folder(Path(folder)):
        yield


def write_metrics(path, rows):
    """Without the timings."""
    kept = [{name: value for name, value in row.items() if not name.endswith("time")} for row in rows]
    path.write_text("".join(json.dumps(row) + "\n" for row in kept))


def record_curves(folder):
    for name in curves.COMMANDS:
        with scratch_folder():
            write_metrics(folder / f"{name}.jsonl", curves.run_curve(name))


def make_base_relative(checkpoint):
    """An adapter holds the absolute path of its base. This is the one edit to what the release wrote."""
    config = checkpoint / "adapter_config.json"
    config.write_text(config.read_text().replace(str(Path("model").resolve()), "model"))
    manifest = read_json(checkpoint / "policy_zoo.json")
    manifest["files"][config.name] = config.stat().st_size
    (checkpoint / "policy_zoo.json").write_text(json.dumps(manifest) + "\n")


def record_stopped_run(folder, last_step, settings):
    with suppress(KeyboardInterrupt):
        train(GRPO(), output_dir="run", callbacks=[StopAfter(last_step)], **settings)
    checkpoint = Path(f"run/checkpoint-{last_step}")
    if (checkpoint / "adapter_config.json").exists():
        make_base_relative(checkpoint)
    shutil.copytree("run", folder / "run", ignore=shutil.ignore_patterns(".lock"))
    run_command(f"algos.export {checkpoint} exported --merge")
    shutil.copyfile("exported/model.safetensors", folder / "exported.safetensors")


def record_unbroken_run(folder, settings):
    result = train(GRPO(), output_dir="unbroken", **settings)
    folder.mkdir()
    write_metrics(folder / "metrics.jsonl", read_lines(result.output_dir / "metrics.jsonl"))
    for path in (result.output_dir / "completions.jsonl", *result.output_dir.glob("*.safetensors")):
        shutil.copyfile(path, folder / path.name)


def record_format_1(folder):
    for name, (last_step, settings) in STOPPED_RUNS.items():
        with scratch_folder():
            record_stopped_run(folder / name, last_step, COMMON_SETTINGS | settings)
            record_unbroken_run(folder / name / "unbroken", COMMON_SETTINGS | settings)


def record_other_tokens(folder):
    """Runs whose rows are tokenized otherwise now, or whose samples end earlier."""
    for name, (algorithm, settings) in OTHER_TOKENS.items():
        with scratch_folder():
            Path("odd.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ODD_PAIRS))
            with suppress(KeyboardInterrupt):
                train(algorithm(), output_dir="run", callbacks=[StopAfter(1)], max_steps=2, lora_r=1, **settings)
            make_base_relative(Path("run/checkpoint-1"))
            shutil.copytree("run", folder / name / "run", ignore=shutil.ignore_patterns(".lock"))
            if algorithm is DPO:
                shutil.copy("odd.jsonl", folder / name)


def class_members(cls):
    """Its own and inherited ones, but for the fields, which `describe` has, and for what Python's classes give it."""
    if not inspect.isclass(cls):
        return {}
    names = {name for base in cls.__mro__ if base.__module__ != "builtins" for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names -= {field.name for field in dataclasses.fields(cls)}
    public = sorted(name for name in names if not name.startswith("_"))
    if "__init__" in names and cls is not Step:  # only the loop can make a Step
        public.append("__init__")
    return {name: interface.describe(getattr(cls, name)) for name in public}


def object_members(value):
    members = {name: interface.describe(getattr(value, name)) for name in dir(value) if not name.startswith("_")}
    if "where" in members:
        members["where"] = {}  # it is for messages, whose wording is free
    return members


def command_flags(command):
    """TRL's flags that have no setting here are pinned by name alone, as they may come to have one."""
    actions = interface.parser_actions(command)
    trl_only = [action for action in actions if action.help == argparse.SUPPRESS and action.nargs == "*"]
    return {
        "flags": interface.describe_flags([action for action in actions if action not in trl_only]),
        "trl_only": [name for action in trl_only for name in action.option_strings],
    }


def json_text(value, depth, indent=""):
    """With a line for each key down to `depth`, so that a search finds a member or a flag on one line."""
    if not (depth and value and isinstance(value, dict)):
        return json.dumps(value)
    inner = indent + "  "
    lines = [f"{inner}{json.dumps(key)}: {json_text(item, depth - 1, inner)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def write_json(path, value, depth):
    path.write_text(json_text(value, depth) + "\n")


def record_interface(folder):
    exported = {}
    for name, value in interface.exported_names().items():
        exported[name] = {"itself": interface.describe(value), "members": class_members(value)}
    write_json(folder / "exported.json", exported, depth=3)

    with scratch_folder():
        handed = {name: object_members(value) for name, value in sorted(interface.live_objects().items())}
    write_json(folder / "handed_to_plugins.json", handed, depth=2)

    commands = [*interface.TRAINING_COMMANDS, *interface.OTHER_COMMANDS]
    write_json(folder / "flags.json", {command: command_flags(command) for command in commands}, depth=3)

    defaults = {}
    for command in interface.TRAINING_COMMANDS:
        with scratch_folder():
            defaults[command] = interface.default_settings(command)
    write_json(folder / "defaults.json", defaults, depth=2)


def require_the_release():
    checkout = Path(algos.__file__).parents[1]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout, text=True)
    edits = subprocess.check_output(["git", "diff", "HEAD"], cwd=checkout)
    if not commit.startswith(RELEASE) or edits:
        raise SystemExit(f"{checkout} is not a clean checkout of {RELEASE}. Put one first in PYTHONPATH.")


def main():
    parts = {
        "curves": record_curves,
        "format_1": record_format_1,
        "other_tokens": record_other_tokens,
        "interface": record_interface,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts, help="the folders to write anew")
    names = parser.parse_args().parts
    require_the_release()
    torch.set_num_threads(1)
    for name in names:
        folder = HERE / "stored" / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        parts[name](folder)


if __name__ == "__main__":
    main()
