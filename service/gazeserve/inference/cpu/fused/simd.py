"""Fixed-point SIMD vector types for Numba, and their LLVM intrinsics. Memory accesses are not bounds-checked.

The two multiplications have an x86 instruction and a portable form, which give identical results.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, register_model

LANES = 16
FRACTION_BITS = 15  # of the second operand of `multiply_fraction`

_CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_AVX2 = "+avx2" in _CPU_FEATURES
HAS_AVX512 = "+avx512bw" in _CPU_FEATURES

intrinsic: Any = extending.intrinsic  # Its annotations include the typing context, which callers do not pass.
_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(ir.IntType(16), LANES)
_WIDE_VECTOR = ir.VectorType(_INT32, LANES)


class _VectorType(types.Type):
    def __init__(self, llvm_type: Any) -> None:
        super().__init__(f"int{llvm_type.element.width}x{llvm_type.count}")
        self.llvm_type = llvm_type


vector = _VectorType(_VECTOR)
wide_vector = _VectorType(_WIDE_VECTOR)
"""An int32 accumulator per lane, or a pair of int16 values."""


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


def emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any, llvm_type: Any) -> Any:
    """Emit a pointer to `llvm_type` from the first two arguments: an array and an index."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), llvm_type.as_pointer())


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_shuffle(builder: Any, first: Any, second: Any, indices: Any) -> Any:
    """Emit a vector of the lanes at `indices` in the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(indices))(list(indices)))


def _emit_broadcast(builder: Any, value: Any) -> Any:
    first_lane = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT32(0))
    return emit_shuffle(builder, first_lane, first_lane, [0] * LANES)


def _define_load(numba_type: _VectorType) -> Callable[[Any, Any], Any]:
    def load_vector(_: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(emit_pointer(context, builder, signature, arguments, numba_type.llvm_type), align=2)

        return numba_type(array, types.intp), emit

    return intrinsic(load_vector)


def _define_elementwise(llvm_name: str) -> Callable[[Any, Any], Any]:
    def apply_elementwise(_: Any, first: Any, second: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _emit_call(builder, f"llvm.{llvm_name}.v{LANES}i16", _VECTOR, *arguments)

        return vector(vector, vector), emit

    return intrinsic(apply_elementwise)


load = _define_load(vector)
"""Return the vector `array[index : index + LANES]`."""
load_wide = _define_load(wide_vector)
"""Return `array[index : index + 2 * LANES]` as a wide vector."""
add = _define_elementwise("sadd.sat")
"""Return the saturated elementwise sum."""
maximum = _define_elementwise("smax")
minimum = _define_elementwise("smin")


@intrinsic
def store(_: Any, array: Any, index: Any, values: Any) -> Any:
    """Write the vector `values` to `array[index : index + LANES]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], emit_pointer(context, builder, signature, arguments, _VECTOR), align=2)

    return types.void(array, types.intp, vector), emit


@intrinsic
def broadcast(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(builder, arguments[0])

    return vector(types.int16), emit


@intrinsic
def multiply_fraction(_: Any, values: Any, fractions: Any) -> Any:
    """Return `values * fractions / 2**FRACTION_BITS`, rounded to nearest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if HAS_AVX2:
            return _emit_call(builder, "llvm.x86.avx2.pmul.hr.sw", _VECTOR, *arguments)
        product = builder.mul(*(builder.sext(argument, _WIDE_VECTOR) for argument in arguments))
        rounded = builder.add(product, _WIDE_VECTOR([1 << (FRACTION_BITS - 1)] * LANES))
        return builder.trunc(builder.ashr(rounded, _WIDE_VECTOR([FRACTION_BITS] * LANES)), _VECTOR)

    return vector(vector, vector), emit


@intrinsic
def accumulate_pair(_: Any, array: Any, index: Any, weight_pairs: Any, accumulator: Any) -> Any:
    """Add to each lane of `accumulator` the dot product of its weight pair with `array[index : index + 2]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pair_vector = ir.VectorType(ir.IntType(16), 2 * LANES)
        weights = builder.bitcast(arguments[2], pair_vector)
        total = arguments[3]
        if not HAS_AVX2:
            pointer = emit_pointer(context, builder, signature, arguments, ir.IntType(16))
            for parity in range(2):
                values = _emit_broadcast(builder, builder.load(builder.gep(pointer, [_INT32(parity)])))
                factors = emit_shuffle(builder, weights, weights, range(parity, 2 * LANES, 2))
                product = builder.mul(builder.sext(values, _WIDE_VECTOR), builder.sext(factors, _WIDE_VECTOR))
                total = builder.add(total, product)
            return total
        pair = builder.load(emit_pointer(context, builder, signature, arguments, _INT32), align=2)
        values = builder.bitcast(_emit_broadcast(builder, pair), pair_vector)
        if HAS_AVX512:
            return builder.add(
                total, _emit_call(builder, "llvm.x86.avx512.pmaddw.d.512", _WIDE_VECTOR, values, weights)
            )
        values = emit_shuffle(builder, values, values, range(LANES))
        low, high = (
            _emit_call(
                builder,
                "llvm.x86.avx2.pmadd.wd",
                ir.VectorType(_INT32, LANES // 2),
                values,
                emit_shuffle(builder, weights, weights, range(start, start + LANES)),
            )
            for start in (0, LANES)
        )
        return builder.add(total, emit_shuffle(builder, low, high, range(LANES)))

    return wide_vector(array, types.intp, wide_vector, wide_vector), emit


@intrinsic
def narrow(_: Any, accumulator: Any, shifts: Any) -> Any:
    """Return `accumulator >> shifts`, lane by lane, saturated to int16."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.ashr(*arguments)
        for name, bound in (("smax", -(2**15)), ("smin", 2**15 - 1)):
            values = _emit_call(
                builder, f"llvm.{name}.v{LANES}i32", _WIDE_VECTOR, values, _WIDE_VECTOR([bound] * LANES)
            )
        return builder.trunc(values, _VECTOR)

    return vector(wide_vector, wide_vector), emit
