"""Write flags.md, api.md and the table in from-trl.md. `make docs` runs this; a test checks that they are current."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any, get_args, get_origin

import algos
from algos.config import trl_flags
from algos.config.command_line import title_of
from algos.config.flag_schema import FlagSchema
from algos.config.settings import Settings
from sharding import Flag, FlagGroup

PACKAGES = ("algos", "algos.losses", "rollout", "rewards", "sharding")
NOTICE = "<!-- Generated from the code by `make docs`. Edit the docstrings and the flags' help, not this file. -->"
BOUNDS = {"minimum": "≥", "above": ">", "maximum": "≤", "below": "<"}
TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "text", Any: "text"}
SECTION = re.compile(r"(Args|Attributes|Raises|Returns|Yields):")

FLAGS_INTRODUCTION = """\
A command takes its own algorithm's flags and all of the shared ones, and `--help` lists them. Each is also a key in a
`--config` file, and a keyword in Python. [Running a job](runs.md#giving-settings) has the syntax. An empty default
means that the flag is not set, and its description says what happens then. [Limits](limits.md) has those
that span several flags."""

API_INTRODUCTION = """\
These are the public names: those in each package's `__all__`. Import them from the package, as in
`from rollout import Group`. A released name keeps working. Anything that is not listed here may change."""

TRL_NOTICE = (
    "<!-- From here on, `make docs` generates this page from algos/config/trl_flags.py and the installed TRL. -->"
)
# Our command for each of TRL's trainers, by the name of its config, and the module of its script.
TRL_TRAINERS = {
    "SFT": (algos.SFT, "sft"),
    "DPO": (algos.DPO, "dpo"),
    "KTO": (algos.KTO, "kto"),
    "Reward": (algos.RewardModel, "reward"),
    "GRPO": (algos.GRPO, "grpo"),
    "RLOO": (algos.RLOO, "rloo"),
    "Distillation": (algos.Distill, "distillation"),
}
TRL_KINDS = ("refused", "translated", "no effect", "same")
_INIT_KWARGS = "A few keys, such as `quantization_config`, as the run decides [how a model loads](models.md)."
_IN_A_STEP = "[`--prompts_per_step`](runs.md#set-the-batch-size). Memory has its own flag"
# Our own flags that do not do all that TRL's of that name do. One that refuses ordinary values counts as refused.
NOT_THE_SAME = {
    "deepspeed": ("refused", "A dict in place of the file, and [some settings](sharding.md) such as fp16."),
    "generation_kwargs": (
        "refused",
        "Keys that not every Rollout can follow, such as beam search. [The others](rollouts.md) work.",
    ),
    "lr_scheduler_type": ("refused", "The two that follow a metric, as the rate is a function of the step here."),
    "model_init_kwargs": ("refused", _INIT_KWARGS),
    "teacher_model_init_kwargs": ("refused", _INIT_KWARGS),
    "optim": ("refused", "All but SGD and AdamW (also 8-bit and paged), whose state the Sharders checkpoint."),
    "report_to": ("refused", "All but `tensorboard`, `wandb`, `trackio` and `mlflow`. Use a callback for another."),
    "gradient_accumulation_steps": ("translated", _IN_A_STEP),
    "per_device_train_batch_size": ("translated", _IN_A_STEP),
    "lora_dropout": ("no effect", "Dropout stays off"),
    "packing": ("no effect", "Rows are always packed, and a step's size counts rows, not packs"),
    "remove_unused_columns": ("no effect", "Every column is kept"),
}


def flags_page() -> str:
    """A table for each algorithm, and one for each component's flags."""
    blocks = ["# Flag reference", NOTICE, FLAGS_INTRODUCTION]
    for name in algos.__all__:
        value = getattr(algos, name)
        if is_algorithm(value) and not inspect.isabstract(value):
            blocks += [f"## {name}", f"`python -m {value.__module__}`", flag_table(value, Flag.of_fields(value))]
    blocks.append("## Shared flags")
    for group in Settings.groups().values():
        blocks += [f"### {title_of(group)}", flag_table(group, group.flags())]
    return "\n\n".join(blocks) + "\n"


def is_algorithm(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, algos.Algorithm)


def flag_table(owner: Any, flags: list[Flag]) -> str:
    metadata = {field.name: field.metadata for field in fields(owner)}
    rows = []
    for flag in flags:
        names = ", ".join(f"`--{name}`" for name in (flag.name, flag.alias) if name)
        rows.append([names, values_of(flag), range_of(metadata[flag.name]), default_of(flag), flag.help])
    return table(["Flag", "Takes", "Range", "Default", "Description"], rows)


def range_of(metadata: Mapping[str, Any]) -> str:
    bounds = {key: metadata[key] for key in BOUNDS if metadata[key] is not None}
    if "minimum" in bounds:
        bounds.pop("above", None)  # with both, the minimum is the tighter one
    return " and ".join(f"{BOUNDS[key]} {bound:,}" for key, bound in bounds.items())


def values_of(flag: Flag) -> str:
    if get_origin(flag.type) is dict:
        return "JSON object"
    is_list = get_origin(flag.type) is list
    single = get_args(flag.type)[0] if is_list else flag.type
    values = ", ".join(f"`{choice}`" for choice in flag.choices) or TYPE_NAMES[single]
    return f"one or more: {values}" if is_list else values


def default_of(flag: Flag) -> str:
    if flag.default in (None, []):
        return ""
    values = flag.default if isinstance(flag.default, list) else [flag.default]
    return f"`{' '.join(map(str, values)).lower()}`"


def from_trl_page() -> str:
    """The page's own text, and after it a row for each of TRL's flags."""
    text = (Path(__file__).parent / "from-trl.md").read_text(encoding="utf-8").partition(TRL_NOTICE)[0]
    rulings = trl_rulings()
    counts = {kind: len({name for name, found, _ in rulings if found == kind}) for kind in TRL_KINDS}
    total = len({name for name, _, _ in rulings})
    listed = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    rows = []
    for (name, kind, note), commands in sorted(rulings.items(), key=lambda item: (TRL_KINDS.index(item[0][1]), item)):
        rows.append([f"`{name}`", "all" if len(commands) == len(TRL_TRAINERS) else ", ".join(commands), kind, note])
    in_trl = {name for name, _, _ in rulings}
    others = [name for name in sorted(trl_flags.TRL_ONLY_FLAGS - in_trl) if not is_our_flag(name)]
    blocks = [
        text + TRL_NOTICE,
        f"TRL {import_module('trl').__version__} has {total} flags for these trainers: {listed}.",
        table(["Flag", "Commands", "Here", "Note"], rows),
        "## Keys of other versions and other projects",
        "These come from older releases of TRL and transformers, from CPO, open-r1 and the alignment handbook.",
        table(["Key", "Here", "Note"], [[f"`{name}`", *ruling_on(name)] for name in others]),
    ]
    return "\n\n".join(blocks) + "\n"


def trl_rulings() -> dict[tuple[str, str, str], list[str]]:
    """For each flag of TRL's scripts, with its kind and its note, the commands in which that holds."""
    trl = import_module("trl")
    rulings: dict[tuple[str, str, str], list[str]] = {}
    for trainer, (algorithm, script) in TRL_TRAINERS.items():
        arguments = getattr(import_module(f"trl.scripts.{script}"), f"{trainer}ScriptArguments", trl.ScriptArguments)
        classes = (getattr(trl, f"{trainer}Config"), trl.ModelConfig, arguments, trl.DatasetMixtureConfig)
        schema = FlagSchema(algorithm, {})
        for name in {field.name for cls in classes for field in fields(cls) if field.init}:
            kind, note = NOT_THE_SAME.get(name, ("same", "")) if schema.knows(name) else ruling_on(name)
            rulings.setdefault((name, kind, note), []).append(algorithm.__module__.rpartition(".")[2])
    return rulings


def ruling_on(name: str) -> tuple[str, str]:
    """The kind and the note of a setting that is no flag here."""
    if name in trl_flags.RENAMED:
        new_name = trl_flags.RENAMED[name]
        return "refused" if new_name in trl_flags.REFUSED else "translated", f"Another name for `{new_name}`"
    if name in trl_flags.TRANSLATED:
        return "translated", trl_flags.TRANSLATED[name]
    kind = "refused" if name in trl_flags.REFUSED else "no effect"
    reason = (trl_flags.REFUSED.get(name) or trl_flags.NO_EFFECT[name]).reason
    return kind, re.sub(r"--\w+", r"`\g<0>`", reason[:1].upper() + reason[1:])


def is_our_flag(name: str) -> bool:
    return any(FlagSchema(algorithm, {}).knows(name) for algorithm, _ in TRL_TRAINERS.values())


def api_page() -> str:
    """An index, and then every public name with its signature and docstring."""
    index = []
    sections = []
    for package in map(import_module, PACKAGES):
        # Constants have no docstring of their own, so they are listed with their value.
        public = [name for name in package.__all__ if not inspect.ismodule(getattr(package, name))]
        constants = [name for name in public if not callable(getattr(package, name))]
        names = sorted((name for name in public if name not in constants), key=str.lower)
        qualified = {name: f"{package.__name__}.{name}" for name in names}
        links = [f"[`{name}`](#{anchor(qualified[name], qualified.values())})" for name in names]
        index.append([f"`{package.__name__}`", ", ".join(links)])
        sections += [f"## {package.__name__}", markdown(package.__doc__ or "")]
        sections += [describe_constant(name, getattr(package, name)) for name in constants]
        for name in names:
            sections += [f"### {qualified[name]}", *describe(getattr(package, name), package.__name__)]
    blocks = ["# API reference", NOTICE, API_INTRODUCTION, table(["Package", "Names"], index), *sections]
    return "\n\n".join(block for block in blocks if block) + "\n"


def anchor(title: str, all_titles: Iterable[str]) -> str:
    """GitHub ignores case, and numbers a heading that then repeats an earlier one."""
    same = [other for other in all_titles if other.lower() == title.lower()]
    plain = title.lower().replace(".", "")
    return f"{plain}-{same.index(title)}" if same.index(title) else plain


def describe_constant(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return f"`{name}` is a table with the keys {', '.join(f'`{key}`' for key in value)}."
    return f"`{name}` is `{value!r}`." if isinstance(value, str) else f"`{name}` is {value:,}."


def describe(value: Any, package: str) -> list[str]:
    if not value.__module__.startswith(package):
        return [f"The same as `{value.__module__.partition('.')[0]}.{value.__name__}`."]
    if not inspect.isclass(value):
        return [f"`{value.__name__}{signature(value)}`", markdown(value.__doc__)]

    blocks = []
    is_flag_base = is_dataclass(value) and any("help" in field.metadata for field in fields(value))
    has_flags = is_algorithm(value) or issubclass(value, FlagGroup) or is_flag_base
    if not has_flags and (is_dataclass(value) or "__init__" in vars(value)):
        blocks.append(f"`{value.__name__}{signature(value)}`")
    bases = [base.__name__ for base in value.__bases__ if base.__name__ not in ("object", "ABC", "tuple")]
    if bases:
        blocks.append(f"A subclass of `{'`, `'.join(bases)}`.")
    blocks.append(markdown(value.__doc__ or ""))
    if has_flags and fields(value):
        flags = ", ".join(f"`{flag.name}`" for flag in Flag.of_fields(value) if flag.help)
        blocks.append(f"Its [flags](flags.md) are keyword arguments: {flags}.")
    for name, member in public_members(value).items():
        is_property = not callable(member)
        heading = name if is_property else f"{name}{signature(member)}"
        note = " (abstract)" if getattr(member, "__isabstractmethod__", False) else ""
        blocks += [f"#### `{value.__name__}.{heading}`{note}", markdown(member.__doc__)]
    return blocks


def public_members(cls: type) -> dict[str, Any]:
    """The methods and properties that `cls` itself defines, but for overrides that have no docstring."""
    members = {}
    for name, raw in vars(cls).items():
        is_field = name in inspect.get_annotations(cls)
        is_member = hasattr(raw, "__get__") and not is_field  # methods and properties are descriptors
        if is_member and (name == "__call__" or not name.startswith("_")) and getattr(cls, name).__doc__:
            members[name] = getattr(cls, name)
    return members


def signature(function: Any) -> str:
    """With defaults and without annotations, which the docstring puts into words."""
    found = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in found.parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    text = str(inspect.Signature(parameters)).replace("<factory>", "...")
    text = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", text)
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def markdown(docstring: str) -> str:
    """Paragraphs stay as they are, and each Google-style section becomes a table."""
    blocks = []
    lines = inspect.cleandoc(docstring).splitlines()
    for is_blank, paragraph in groupby(lines, key=lambda line: not line.strip()):
        if is_blank:
            continue
        first, *rest = paragraph
        section = SECTION.fullmatch(first)
        body = textwrap.dedent("\n".join(rest))
        if not section:
            blocks.append("\n".join([first, *rest]))
        elif section[1] in ("Returns", "Yields"):
            blocks.append(f"{section[1]}: {body}")
        else:
            entries = [" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body)]
            title = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}[section[1]]
            blocks.append(table([title, "Description"], [[f"`{name}`", text] for name, _, text in entries]))
    return "\n\n".join(blocks)


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


PAGES = {"flags.md": flags_page, "api.md": api_page, "from-trl.md": from_trl_page}

if __name__ == "__main__":
    for file_name, page in PAGES.items():
        (Path(__file__).parent / file_name).write_text(page(), encoding="utf-8")
