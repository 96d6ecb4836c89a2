"""Element types, and the names under which they travel.

A type that can be reduced travels under NumPy's name for it. Any other travels as the Python
literal that describes it in a `.npy` header, such as `'<U5'`.
"""

import ast
import contextlib
import functools
import importlib
from typing import Any

import numpy as np

from paceline import _native
from paceline._errors import UsageError


def name_of_foreign(name: str) -> str:
    """The travelling name of a type that NumPy lacks, given its name in ml_dtypes or torch."""
    return name if name == "bfloat16" else repr(name)


@functools.lru_cache(maxsize=256)
def name_of_text(name: str) -> str:
    """The travelling name of a type that another library calls so."""
    with contextlib.suppress(UsageError):
        if _native.type_name(name) == name:
            return name
    return name_of_foreign(name)


@functools.lru_cache(maxsize=256)
def name_of(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject:
        raise UsageError(f"arrays of {dtype} cannot be sent, since their elements vary in size")
    if dtype.type.__module__ != "numpy":
        return name_of_foreign(dtype.name)
    if dtype.kind in "biufc":
        with contextlib.suppress(UsageError):
            return _native.type_name(dtype.name)
    return repr(np.lib.format.dtype_to_descr(dtype.newbyteorder("=")))


@functools.lru_cache(maxsize=256)
def named(name: str) -> np.dtype[Any]:
    description: Any = ast.literal_eval(name) if name[0] in "'[" else name
    try:
        dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(description)
    except TypeError:
        try:
            dtype = np.dtype(getattr(importlib.import_module("ml_dtypes"), description))
        except (ImportError, AttributeError):
            raise UsageError(f"NumPy needs the package ml_dtypes for {description}") from None
    # The name may be another rank's word, and bytes must never be taken for pointers.
    name_of(dtype)
    return dtype


def parse(dtype: Any) -> np.dtype[Any]:
    """Reads the `dtype` argument of `empty`. Our names come first, and then NumPy's."""
    unknown = None
    if isinstance(dtype, str):
        try:
            return named(_native.type_name(dtype))
        except UsageError as error:
            if dtype.strip().lower() in ("i8", "u8"):
                raise
            unknown = error
    try:
        parsed: np.dtype[Any] = np.dtype(dtype)
    except TypeError as error:
        raise unknown or UsageError(f"dtype: {error}") from None
    name_of(parsed)
    return parsed
