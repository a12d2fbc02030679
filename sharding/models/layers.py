"""Finding a model's transformer layers, which are the units of sharding, casting, compiling and checkpointing."""

from __future__ import annotations

import inspect
from collections import Counter
from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.phi3.modeling_phi3 import Phi3MLP


def find_layers(lm: Any) -> list[Any]:
    """The modules that transformers would checkpoint, or else those that the model names in `_no_split_modules`."""
    layers = [module for module in lm.modules() if isinstance(module, GradientCheckpointingLayer)]
    if layers:
        return layers
    class_names = lm._no_split_modules or ()
    return [module for module in lm.modules() if type(module).__name__ in class_names]


def outermost_layers(lm: Any) -> list[Any]:
    """The layers that are not inside another layer."""
    layers = find_layers(lm)
    nested_modules = set()
    for layer in layers:
        for child in layer.children():
            nested_modules.update(child.modules())
    return [layer for layer in layers if layer not in nested_modules]


def separable_layers(lm: Any) -> list[Any]:
    """The layers that can be sharded one by one: the outermost ones that share no weight with another module.

    Weights that are tied have to be gathered together.
    """
    uses_in_model = _count_weight_uses(lm)

    def has_only_own_weights(layer: Any) -> bool:
        return all(count == uses_in_model[weight_id] for weight_id, count in _count_weight_uses(layer).items())

    return [layer for layer in outermost_layers(lm) if has_only_own_weights(layer)]


def dense_mlps(lm: Any) -> list[Any]:
    """The layers' MLPs that are known to compute each token by itself, and so can be tiled. Experts are left out."""
    children = [child for layer in find_layers(lm) for child in layer.children()]
    return [child for child in children if has_forward_of(child, LlamaMLP) or has_forward_of(child, Phi3MLP)]


def _count_weight_uses(module: Any) -> Counter[int]:
    """How many times each weight, by its id, is registered under `module`."""
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def has_forward_of(module: Any, known_class: Any) -> bool:
    """Whether the class of `module` has the same `forward` bytecode as `known_class`.

    `isinstance` cannot tell, as most model families copy Llama's modules under their own names.
    """
    return has_same_code(type(module).forward, known_class.forward)


def has_same_code(function: Any, known_function: Any) -> bool:
    """Whether two functions have the same bytecode, names, constants and defaults, whatever their docstrings."""

    def code_of(candidate: Any) -> tuple[Any, ...]:
        code = candidate.__code__
        constants = [constant for constant in code.co_consts if not isinstance(constant, str)]
        return code.co_code, code.co_names, constants, candidate.__defaults__

    function = inspect.unwrap(function)  # one decorator gives all its functions the same code
    known_function = inspect.unwrap(known_function)
    are_functions = hasattr(function, "__code__") and hasattr(known_function, "__code__")
    return are_functions and code_of(function) == code_of(known_function)
