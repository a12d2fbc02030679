"""A run's environments and tools: importing them, and finding the one for a row."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from functools import partial
from typing import Any

from rollout.envs.environment_spec import EnvironmentSpec, factory_spec, step_spec, tools_spec
from rollout.envs.environment_worker import EnvironmentWorker, describe_failure
from rollout.envs.options import EnvironmentOptions
from rollout.envs.worker_pool import WorkerPool
from rollout.text.rows import BadRow
from sharding import UserError, import_named, importing_files_once

_ROUTING_COLUMN = "environment"


class Environments:
    """The user's environments and tools, imported and checked. Call `close` to close the instances that are left.

    Args:
        options: They name an environment, tools or both. They are kept as `self.options`.

    Attributes:
        pool: Where episodes get their instances.
        specs: Each kind of episode, by the value of the column `environment` that chooses it, or else under None.
    """

    def __init__(self, options: EnvironmentOptions) -> None:
        self.options = options
        self.pool = WorkerPool(options.environment_timeout)
        try:
            with importing_files_once():
                self.specs = self._load()
        except BaseException:
            self.close()
            raise

    @property
    def reward_names(self) -> list[str]:
        """The names of the classes that give a reward."""
        return list(dict.fromkeys(spec.name for spec in self.specs.values() if spec.gives_reward))

    def spec_for(self, columns: Mapping[str, Any], where: str) -> EnvironmentSpec:
        """The kind of episode for the row at `where`. Raises BadRow if its `columns` do not suit any."""
        key = None if None in self.specs else columns.get(_ROUTING_COLUMN)
        if not isinstance(key, str | None) or key not in self.specs:
            names = ", ".join(map(str, self.specs))
            raise BadRow(where, f"has {key!r} as its {_ROUTING_COLUMN!r}, and --environment_factory has only: {names}.")
        spec = self.specs[key]
        given = self.reset_keywords(columns, prompt="")
        for name in spec.required_columns:
            if name not in given:
                raise BadRow(where, f"has no column {name!r}, which {spec.name}.reset needs.")
        return spec

    def reset_keywords(self, columns: Mapping[str, Any], prompt: Any) -> dict[str, Any]:
        """What `reset` may take for a row with these `columns` and this `prompt`."""
        keywords = {**columns, "prompt": prompt}
        if None not in self.specs:
            keywords.pop(_ROUTING_COLUMN, None)
        return keywords

    def close(self) -> None:
        """Close the instances, and end the threads."""
        self.pool.close()

    def _load(self) -> dict[str | None, EnvironmentSpec]:
        options = self.options
        tools = [_imported(tool, "tools") for tool in options.tools or []]
        if options.environment is not None:
            return {None: self._step_spec(_factory(options.environment, "environment"), tools)}
        if options.environment_factory is None:
            return {None: tools_spec(tools)}

        given = options.environment_factory
        specs = {}
        for key, source in given.items() if isinstance(given, dict) else [(None, given)]:
            factory = _factory(source, "environment_factory")
            specs[key] = self._from_an_instance(factory, partial(factory_spec, factory, tools=tools))
        return specs

    def _step_spec(self, factory: Callable[[], Any], tools: list[Any]) -> EnvironmentSpec:
        cls = factory.func if isinstance(factory, partial) else factory
        if isinstance(cls, type):
            return step_spec(factory, cls, tools)
        return self._from_an_instance(factory, lambda instance: step_spec(factory, type(instance), tools))

    def _from_an_instance(
        self, factory: Callable[[], Any], describe: Callable[[Any], EnvironmentSpec]
    ) -> EnvironmentSpec:
        """Make one instance, as only that shows which class `factory` makes."""
        worker = EnvironmentWorker(factory, self.pool.event_loop)
        creation = worker.submit(worker.create)
        try:
            timeout = self.options.environment_timeout
            if not wait([creation], timeout).done:
                raise UserError(f"Making the environment took over {timeout:g} s. Raise --environment_timeout.")
            error = creation.exception()
            if error is not None:
                raise UserError(f"The environment cannot be made. Fix this:\n{describe_failure(error)}") from error
            spec = describe(worker.instance)
        except BaseException:
            worker.abandon()
            self.pool.put(worker, EnvironmentSpec(has_close=hasattr(worker.instance, "close")))
            raise
        self.pool.put(worker, spec)
        return spec


def _imported(source: Any, flag_name: str) -> Any:
    return import_named(source, flag_name) if isinstance(source, str) else source


def _factory(source: Any, flag_name: str) -> Callable[[], Any]:
    factory = _imported(source, flag_name)
    if not callable(factory):
        raise UserError(
            f"--{flag_name} is an instance of {type(factory).__name__}, and each episode needs its own. Give the class."
        )
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise UserError(
            f"--{flag_name} is called without arguments, and is {error}. "
            "Give that a default, or bind it with functools.partial."
        ) from None
    return factory
