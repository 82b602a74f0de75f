"""How the kernels are compiled, and how they reach memory that Python owns.

State lives in NumPy records, which numba passes by reference. Records point to one another by address, so a
whole batch crosses from Python as one array of integers. Kernels never allocate and check no bounds.
"""

import hashlib
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

Record: TypeAlias = Any
Tokens: TypeAlias = Any
"""A C pointer to int32 token ids. A negative index looks back from it."""

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Without numba's runtime, passing an array does not touch an atomic reference count.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "fastmath": True, "no_cfunc_wrapper": True}
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")) if path.stem != "priors"]
_VERSION = hashlib.sha256(b"".join(_SOURCES)).hexdigest()[:12]
_MADV_HUGEPAGE = 14
"""Linux's value. conda's Python is built against headers that lack it, so its `mmap` has no such name."""


def kernel(function: _Function) -> _Function:
    """Compiles a function that only other kernels call."""
    return cast(_Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def entry_point(function: _Function) -> _Function:
    """Compiles a function that Python calls, and caches the code on disk if any cache folder is writable."""
    # numba only notices edits to the function's own file, so the cache's name covers its neighbours too.
    function.__qualname__ += f"_{_VERSION}"
    try:
        return cast(_Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:
        return cast(_Function, numba.njit(**_OPTIONS)(function))


def _cast_to(target: Any) -> Callable[[int], Any]:
    def typer(_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(target))

        return target(numba.int64), generate

    return cast(Callable[[int], Any], intrinsic(typer))


def record_at(dtype: np.dtype[np.void]) -> Callable[[int], Record]:
    """Makes a kernel that views an address as a record of this type."""
    return _cast_to(numba.from_dtype(dtype))


tokens_at: Callable[[int], Tokens] = _cast_to(numba.types.CPointer(numba.int32))


def _type_prefetch(_context: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, integer = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, integer, integer, integer])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], signature)
        for_reading, keep_close, data_cache = integer(0), integer(3), integer(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), for_reading, keep_close, data_cache])

    return numba.void(numba.int64), generate


prefetch: Callable[[int], None] = intrinsic(_type_prefetch)
"""Starts loading an address into the cache. After a model's forward pass, none of our tables is there."""


def struct(**fields: Any) -> np.dtype[np.void]:
    """A record type with C's alignment."""
    return np.dtype(list(fields.items()), align=True)


def reserve(size: int, *, huge_pages: bool = False) -> NDArray[np.uint8]:
    """Zeroed bytes that take RAM only as they are written, and return it when dropped."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge_pages:
        with suppress(OSError):  # A kernel may be built without them.
            pages.madvise(_MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])
