"""Explicit SIMD for Numba: vectors of float32 lanes, read and written at raw addresses.

Numba's auto-vectoriser cannot transpose, and resampling along a row needs that. Everything here
is portable LLVM IR, which LLVM splits to fit the registers of the CPU that it runs on.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from dali_pipes.kernels.launch import BFLOAT16, FLOAT16, FLOAT32, UINT8

LANES = 16

inner = njit(nogil=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""Compiles a function that only compiled code calls."""

_FLOAT, _BYTE, _INT = ir.FloatType(), ir.IntType(8), ir.IntType(32)
_FLOATS = ir.VectorType(_FLOAT, LANES)


class _Lanes(types.Type):
    pass


_lanes = _Lanes("lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _Lanes) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _operation(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function of (IR builder, *IR values) callable from compiled code."""

    def wrap(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        # Numba reads the number of arguments from the typing function.
        typers = (
            lambda context: (signature, generate),
            lambda context, a: (signature, generate),
            lambda context, a, b: (signature, generate),
            lambda context, a, b, c: (signature, generate),
            lambda context, a, b, c, d: (signature, generate),
            lambda context, a, b, c, d, e: (signature, generate),
        )
        return intrinsic(typers[len(signature.args)])

    return wrap


def _vector(element: Any, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, LANES), [value] * LANES)


def _read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _write(builder: Any, address: Any, value: Any, align: int = 1) -> Any:
    return builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=align)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(_INT, len(order)), order)
    return builder.shuffle_vector(first, second, mask)


def _advance(builder: Any, address: Any, stride: Any, times: int) -> Any:
    return builder.add(address, builder.mul(stride, stride.type(times)))


_address = types.int64


@_operation(types.float32(_address))
def read_float(builder: Any, address: Any) -> Any:
    return _read(builder, address, _FLOAT)


@_operation(types.uint8(_address))
def read_byte(builder: Any, address: Any) -> Any:
    return _read(builder, address, _BYTE)


@_operation(types.void(_address, _address, types.int64))
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    target, source = (builder.inttoptr(each, _BYTE.as_pointer()) for each in (target, source))
    cgutils.raw_memcpy(builder, target, source, count, 1)


@_operation(_lanes(types.float32))
def splat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(_FLOATS(ir.Undefined), value, _INT(0))
    return _shuffle(builder, one, one, [0] * LANES)


@_operation(_lanes(_address))
def load(builder: Any, address: Any) -> Any:
    return _read(builder, address, _FLOATS)


@_operation(_lanes(_address))
def load_bytes(builder: Any, address: Any) -> Any:
    return builder.uitofp(_read(builder, address, ir.VectorType(_BYTE, LANES)), _FLOATS)


@_operation(types.void(_address, _lanes))
def store(builder: Any, address: Any, value: Any) -> None:
    _write(builder, address, value)


def _define(symbol: Any, instruction: str) -> None:
    @_operation(_lanes(_lanes, _lanes))
    def apply(builder: Any, first: Any, second: Any) -> Any:
        return getattr(builder, instruction)(first, second, flags=["contract"])  # allows FMA

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _lanes else None)


_define(operator.add, "fadd")
_define(operator.mul, "fmul")


@_operation(_lanes(_lanes))
def clamp_to_byte(builder: Any, value: Any) -> Any:
    for comparison, limit in ((">", _vector(_FLOAT, 0.0)), ("<", _vector(_FLOAT, 255.0))):
        value = builder.select(builder.fcmp_ordered(comparison, value, limit), value, limit)
    return value


@_operation(types.void(_address, types.int64, _address, types.int64))
def transpose(builder: Any, target: Any, target_stride: Any, source: Any, stride: Any) -> None:
    """Transpose a block of LANES × LANES floats. Strides are in bytes."""
    rows = [_read(builder, _advance(builder, source, stride, i), _FLOATS) for i in range(LANES)]
    for bit in (1, 2, 4, 8):  # swap one bit of the row number with that bit of the lane number
        low = [i - bit + LANES if i & bit else i for i in range(LANES)]
        for row in (row for row in range(LANES) if not row & bit):
            pair = rows[row], rows[row + bit]
            rows[row] = _shuffle(builder, *pair, low)
            rows[row + bit] = _shuffle(builder, *pair, [i + bit for i in low])
    for i, values in enumerate(rows):
        _write(builder, _advance(builder, target, target_stride, i), values)


@_operation(types.void(_address, _lanes, _lanes, _lanes))
def store_interleaved(builder: Any, address: Any, red: Any, green: Any, blue: Any) -> None:
    """Store 3 × LANES floats as r, g, b, r, g, b, …"""
    both = list(range(2 * LANES))
    halves = _shuffle(builder, red, green, both), _shuffle(builder, blue, blue, both)
    order = [i // 3 + i % 3 * LANES for i in range(3 * LANES)]
    _write(builder, address, _shuffle(builder, *halves, order))


def _to_bfloat16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, ir.VectorType(_INT, LANES))
    odd = builder.and_(builder.lshr(bits, _vector(_INT, 16)), _vector(_INT, 1))
    to_nearest_even = builder.add(builder.add(bits, _vector(_INT, 0x7FFF)), odd)
    top = builder.lshr(to_nearest_even, _vector(_INT, 16))
    return builder.trunc(top, ir.VectorType(ir.IntType(16), LANES))


def _to_uint8(builder: Any, value: Any) -> Any:
    whole = builder.fptosi(builder.fadd(value, _vector(_FLOAT, 0.5)), ir.VectorType(_INT, LANES))
    return builder.trunc(whole, ir.VectorType(_BYTE, LANES))


@_operation(types.void(_address, _lanes, types.int64))
def store_as(builder: Any, address: Any, value: Any, dtype: Any) -> None:
    """Convert to one of the output types, and store."""
    conversions = {
        FLOAT32: lambda builder, value: value,
        FLOAT16: lambda builder, value: builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES)),
        BFLOAT16: _to_bfloat16,
        UINT8: _to_uint8,
    }
    for code, convert in conversions.items():
        with builder.if_then(builder.icmp_signed("==", dtype, dtype.type(code))):
            _write(builder, address, convert(builder, value))


@_operation(types.void(_address, _lanes))
def stream(builder: Any, address: Any, value: Any) -> None:
    """Store past the cache, at a multiple of 64 bytes. Call `fence` after the last one."""
    written = _write(builder, address, value, align=4 * LANES)
    written.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))


@_operation(types.void())
def fence(builder: Any) -> None:
    builder.fence("seq_cst")
