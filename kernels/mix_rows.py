"""Loops over one row of any element type, for Numba.

They are written as LLVM IR with a branch for each type. So one compilation serves every dtype,
including float16 and bfloat16, which Numba lacks.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from dali_pipes.kernels.lanes import LANES
from dali_pipes.kernels.mix_task import CODES

_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}
_BITS = {name: int(name.lstrip("bfloatuin")) for name in CODES if name != "bool"}
_INT = types.int64
intrinsic: Any = extending.intrinsic  # its stubs count the typing context among a call's arguments


def _pointer(builder: Any, address: Any, index: Any, step: Any, kind: Any) -> Any:
    step = index.type(step) if isinstance(step, int) else step
    return builder.inttoptr(builder.add(address, builder.mul(index, step)), kind.as_pointer())


def _convert(builder: Any, value: Any, name: str, real: Any) -> Any:
    """A vector of the type called `name`, as a vector of `real`."""
    count = value.type.count
    if name == "bfloat16":
        words = ir.VectorType(ir.IntType(32), count)
        value = builder.shl(builder.zext(value, words), words([16] * count))
        value, name = builder.bitcast(value, ir.VectorType(ir.FloatType(), count)), "float32"
    if name in _FLOATS:
        convert = builder.fptrunc if name == "float64" else builder.fpext
    else:
        convert = builder.uitofp if name.startswith("u") else builder.sitofp
    return convert(value, ir.VectorType(real, count))


@intrinsic
def add_scaled(
    context: Any, target: Any, base: Any, scale: Any, source: Any, step: Any, count: Any, dtype: Any
) -> Any:
    """`target[i] = base[i] + scale·source[i]`, where `source` has `step` bytes between elements.

    All three are addresses. `target` and `base` hold the type of `scale`, and may be the same.
    """
    real_size = scale.bitwidth // 8

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        target, base, scale, source, step, count, dtype = values

        def loop(name: str, begin: Any, end: Any, width: int) -> None:
            stored = ir.VectorType(_FLOATS.get(name, ir.IntType(_BITS[name])), width)
            reals = ir.VectorType(scale.type, width)
            scales = reals(ir.Undefined)
            for lane in range(width):
                scales = builder.insert_element(scales, scale, ir.IntType(32)(lane))
            with cgutils.for_range_slice(builder, begin, end, count.type(width)) as (i, _):
                value = builder.load(_pointer(builder, source, i, step, stored), align=1)
                value = _convert(builder, value, name, scale.type)
                value = builder.fmul(value, scales, flags=["contract"])
                before = builder.load(_pointer(builder, base, i, real_size, reals), align=1)
                value = builder.fadd(before, value, flags=["contract"])
                builder.store(value, _pointer(builder, target, i, real_size, reals), align=1)

        zero = count.type(0)
        for name, bits in _BITS.items():
            with builder.if_then(builder.icmp_signed("==", dtype, dtype.type(CODES[name]))):
                adjacent = builder.icmp_signed("==", step, step.type(bits // 8))
                whole = builder.select(adjacent, builder.and_(count, count.type(-LANES)), zero)
                loop(name, zero, whole, LANES)
                loop(name, whole, count, 1)
        return context.get_dummy_value()

    return types.void(_INT, _INT, scale, _INT, _INT, _INT, _INT), generate


@intrinsic
def gather(context: Any, target: Any, source: Any, step: Any, count: Any, size: Any) -> Any:
    """Copy `count` elements of `size` bytes, which lie `step` bytes apart, side by side."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        target, source, step, count, size = values
        for each in (1, 2, 4, 8):
            kind, matches = ir.IntType(8 * each), builder.icmp_signed("==", size, size.type(each))
            with builder.if_then(matches), cgutils.for_range(builder, count) as loop:
                value = builder.load(_pointer(builder, source, loop.index, step, kind), align=1)
                builder.store(value, _pointer(builder, target, loop.index, each, kind), align=1)
        return context.get_dummy_value()

    return types.void(_INT, _INT, _INT, _INT, _INT), generate


@intrinsic
def pointer(context: Any, address: Any, like: Any) -> Any:
    """An address that can be indexed, as numbers of the type of `like`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], values[1].type.as_pointer())

    return types.CPointer(like)(_INT, like), generate
