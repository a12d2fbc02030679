import pytest
import torch

from sharding.models.forward_patch import is_patched, patched_forward


def test_nested_patches_are_undone_in_turn_even_after_an_error():
    module = torch.nn.Identity()
    with patched_forward(module, lambda x: x + 1):
        with pytest.raises(ZeroDivisionError), patched_forward(module, lambda x: x / 0):
            module(1)
        assert module(1) == 2
    assert module(1) == 1
    assert not is_patched(module)


def test_a_patched_module_still_runs_its_hooks():
    module = torch.nn.Identity()
    module.register_forward_pre_hook(lambda _, inputs: (10 * inputs[0],))
    with patched_forward(module, lambda x: x + 1):
        assert module(1) == 11
