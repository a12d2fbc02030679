"""What a reward function declares: its parameters, and how it may be called."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from rewards.builtin.reward_names import BUILT_IN, NEEDS_GOLD, READS_SOLUTION, USES_MATH_VERIFY
from rewards.builtin.trl_rewards import solution_columns
from rewards.runners.reward_state import state_owner
from sharding import UserError

Function = TypeVar("Function", bound=Callable[..., Any])

_PER_GROUP = "_policy_zoo_per_group"
# The keyword arguments that a reward function can ask for, whatever columns the data has.
_ALWAYS_GIVEN = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"})


def per_group(function: Function) -> Function:
    """Declare that the reward `function` is to be called on one group at a time, as soon as that is sampled.

    Use it as a decorator on a function, a method or a callable class. Groups come in any order, and outside the main
    thread, so a score must depend only on its group.
    """
    try:
        setattr(function, _PER_GROUP, True)
    except (AttributeError, TypeError) as error:
        raise UserError(
            f"rewards.per_group cannot mark {function!r}. Put it on the `def`, or give --reward_per_group."
        ) from error
    return function


@dataclass(frozen=True)
class RewardSignature:
    """A reward function's name and parameters, in a form that a worker process can send back.

    Attributes:
        name: The function's name, or its class's name if it is a callable object.
        named: Its parameters, without `*args` and `**kwargs`.
        required: Those of `named` that have no default.
        takes_kwargs: Whether it has `**kwargs`.
        is_built_in: Whether it is one of the built-in rewards.
        needs_gold: Whether it is a built-in reward that needs a gold answer in every row.
        uses_math_verify: Whether it is a built-in reward that calls math-verify.
        reads_solution: Whether it is a built-in reward that finds the gold as TRL's do.
        has_state: Whether it has `state_dict` and `load_state_dict`, or is a method of an object that has.
        is_async: Whether it is declared with `async def`.
        is_per_group: Whether it may be called on one group at a time: it is built in, or has `per_group`.
    """

    name: str
    named: frozenset[str]
    required: frozenset[str]
    takes_kwargs: bool
    is_built_in: bool
    needs_gold: bool
    uses_math_verify: bool
    reads_solution: bool
    has_state: bool
    is_async: bool
    is_per_group: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> RewardSignature:
        """The signature of `function`."""
        unwrapped = getattr(function, "func", function)  # the function inside a functools.partial
        parameters = inspect.signature(function).parameters.values()
        variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
        named = [parameter for parameter in parameters if parameter.kind not in variadic]
        forms = [function, unwrapped, type(unwrapped).__call__]
        is_built_in = unwrapped in BUILT_IN.values()
        return cls(
            name=getattr(unwrapped, "__name__", type(unwrapped).__name__),
            named=frozenset(parameter.name for parameter in named),
            required=frozenset(parameter.name for parameter in named if parameter.default is parameter.empty),
            has_state=state_owner(function) is not None,
            takes_kwargs=any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters),
            is_built_in=is_built_in,
            needs_gold=unwrapped in NEEDS_GOLD,
            uses_math_verify=unwrapped in USES_MATH_VERIFY,
            reads_solution=unwrapped in READS_SOLUTION,
            is_async=any(map(inspect.iscoroutinefunction, forms)),
            is_per_group=is_built_in or any(getattr(form, _PER_GROUP, None) is True for form in forms),
        )

    @property
    def takes_ids(self) -> bool:
        """Whether it can read token ids. The built-in rewards that do so name them."""
        names = {parameter.lower() for parameter in self.named}
        return bool(names & {"completion_ids", "sampled_ids"}) or (self.takes_kwargs and not self.is_built_in)

    def column_for(self, parameter: str, columns: Collection[str]) -> str | None:
        """Which of `columns` supplies `parameter`, or None.

        It is the column of that name, or else the only one that differs from it just in case or by spaces for
        underscores: `gold_answer` finds `Gold Answer`.
        """
        if parameter in columns:
            return parameter
        similar = [column for column in columns if "_".join(column.lower().split()) == parameter.lower()]
        return similar[0] if len(similar) == 1 else None

    def check_columns(self, name: str, columns: Collection[str], settings: Collection[str]) -> None:
        """Raise `UserError` if the reward `name` needs something that neither `columns` nor `settings` give."""
        given = _ALWAYS_GIVEN | (set(columns) - {"prompt"})
        for parameter in sorted(self.required.difference(settings)):
            if self.column_for(parameter, given) is None:
                raise UserError(
                    f"The reward {name} needs {parameter!r}, which is not among the keywords that this data gives: "
                    f"{', '.join(sorted(given))}. Rename the parameter or the column, or give --reward_kwargs."
                )
        if self.reads_solution and not solution_columns(columns):
            raise UserError(f"The reward {name} needs a column `solution` or `answer`. Name one with --answer_column.")

    def arguments(self, keywords: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        """What to call the function with: the `keywords` and `settings` that it names. `**kwargs` gets all keywords."""
        arguments = dict(keywords) if self.takes_kwargs else {}
        for parameter in self.named:
            column = self.column_for(parameter, keywords)
            if column is not None:
                arguments[parameter] = keywords[column]
            elif parameter in settings:
                arguments[parameter] = settings[parameter]
        return arguments
