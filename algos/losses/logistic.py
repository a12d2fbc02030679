"""The logistic loss, which most losses on preferences are made of."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def neg_log_sigmoid(margin: Tensor) -> Tensor:
    """-log sigmoid(`margin`) for each element, without overflow."""
    return (-margin).logaddexp(margin.new_zeros(()))
