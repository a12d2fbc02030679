"""How a sampled Completion holds its tokens: as arrays in the rank that has them, and as a summary in all ranks.

A list takes about 75 bytes for a token's id, mask and log-prob, and the arrays take 9.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from sharding import UserError


class TokenArrays(NamedTuple):
    """A completion's per-token fields, each [tokens]. They are never changed, so copies of it share them."""

    ids: NDArray[np.int32]
    mask: NDArray[np.bool_]
    sampling_logps: NDArray[np.floating]


class TokenSummary(NamedTuple):
    """What every rank knows of a completion's tokens. The first five are the Completion's properties of those names.

    Attributes:
        sampled_in: The rank that has sampled it, once it has been shared.
        is_everywhere: Whether all ranks were sent its tokens. Otherwise, only that rank is sure to have them.
    """

    length: int
    trained_tokens: int
    is_sampled: bool
    has_finite_logps: bool
    ids_hash: bytes
    sampled_in: int | None
    is_everywhere: bool

    @classmethod
    def of(cls, arrays: TokenArrays, earlier: TokenSummary | None) -> TokenSummary:
        """The summary of `arrays`, which stay in the ranks that an `earlier` summary of them names."""
        return cls(
            length=len(arrays.ids),
            trained_tokens=int(arrays.mask.sum()),
            is_sampled=len(arrays.sampling_logps) > 0,
            has_finite_logps=bool(np.isfinite(arrays.sampling_logps).all()),
            ids_hash=hash_ids(arrays.ids),
            sampled_in=earlier.sampled_in if earlier else None,
            is_everywhere=earlier.is_everywhere if earlier else True,
        )


def hash_ids(ids: NDArray[np.int32]) -> bytes:
    """A hash that is the same in every process."""
    return hashlib.blake2b(ids.tobytes(), digest_size=16).digest()


def exact_floats(values: Sequence[float]) -> NDArray[np.floating]:
    """`values` in float32, as samplers compute them, unless that would round one."""
    wide = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    return narrow if np.array_equal(narrow, wide, equal_nan=True) else wide


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


def raise_in_another_rank(sample: object, name: str) -> NoReturn:
    """Refuse to read the field `name` of a `sample` that this rank has only the summary of."""
    raise UserError(
        f"The algorithm reads `{name}` of a sample whose tokens and text are in another rank. Set "
        "`reads_all_tokens = True` on its class, or use the sample's `length`, `trained_tokens` and `mask_out()`."
    )


class FieldOnDemand:
    """Stands behind a dataclass's field, for the instances that do not have it. `make` gives its value then.

    That value is kept as the field, so it can be changed in place. Python looks in the instance first, so this is not
    called for one that has the field.
    """

    def __init__(self, cls: type, name: str, make: Callable[[Any, str], Any]) -> None:
        self._name = name
        self._make = make
        self._default = vars(cls).get(name, self)

    @classmethod
    def install(cls, target: type, names: Sequence[str], make: Callable[[Any, str], Any]) -> None:
        """Put one behind each of the fields `names` of the dataclass `target`."""
        for name in names:
            setattr(target, name, cls(target, name, make))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self._default
        return vars(instance).setdefault(self._name, self._make(instance, self._name))
