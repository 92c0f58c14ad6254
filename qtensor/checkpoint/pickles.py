"""Pickling the values of a checkpoint that are not tensors, so that `weights_only=True` can read them back."""

import argparse
import collections
import datetime
import io
import pathlib
import pickle
import random
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

_NUMPY_RANDOM = np.random.default_rng, np.random.RandomState, np.random.SeedSequence, np.random.PCG64, np.random.MT19937

# Data that training state is commonly made of, and whose constructors run no other code.
_PLAIN_DATA: list[Any] = [
    *(bytes, dict, float, frozenset, int, list, range, slice),
    *(collections.defaultdict, collections.deque, pathlib.PosixPath, pathlib.PurePosixPath, torch.Generator),
    *(argparse.Namespace, types.SimpleNamespace, random.Random),
    *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(type(make(0)) for make in _NUMPY_RANDOM),
    *(make(0).__reduce__()[0] for make in _NUMPY_RANDOM),
    *(np.dtype, np.ndarray, np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0]),
    *{type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"},
]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """`weights_only` adds items to plain lists and dicts only, so these get theirs as arguments."""
        if type(value) is collections.deque:
            return collections.deque, (list(value), value.maxlen)
        if type(value) is collections.defaultdict:
            return collections.defaultdict, (value.default_factory, dict(value))
        return NotImplemented


def dumps(name: str, value: Any) -> bytes:
    file = io.BytesIO()
    try:
        torch.save(value, file, pickle_module=types.SimpleNamespace(__name__="pickle", Pickler=_Pickler))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"{name} cannot be saved: {error}. Pass tensors, or values that pickle.") from error
    return file.getvalue()


def loads(source: str, archive: bytes, trusted: Iterable[type] = ()) -> Any:
    """Read what `torch.save` wrote. Besides plain data, it may hold instances of `trusted`."""
    allowed = {*_PLAIN_DATA, *trusted} - {*torch.serialization.get_safe_globals()}  # the block removes what it adds
    with torch.serialization.safe_globals(list(allowed)):
        try:
            return torch.load(io.BytesIO(archive), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(archive))
            raise ValueError(
                f"{source} holds {', '.join(sorted(names)) or 'an object'}, and unpickling that could run any code. "
                "If you trust the checkpoint, allow the class with torch.serialization.add_safe_globals."
            ) from None
