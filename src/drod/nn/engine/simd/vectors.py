"""SIMD vectors for Numba intrinsics. The inner loops need registers laid out by hand to reach full rate."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
"""Images that one vector holds."""

FLOAT_BYTES = 4
CACHE_LINE = 64
_HALF_STEP = 0x8000  # of a bf16, in a float32's bits
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).digest()
_FLOAT = ir.FloatType()
_INDEX = ir.IntType(64)

Value = Any
"""A value in the code being generated."""
Function = TypeVar("Function", bound=Callable[..., Any])


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """A full or read-only disk should cost the next run its compiling time, and nothing more."""

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """ATEN_CPU_CAPABILITY changes LANES on one machine, and code for other lanes would overrun arrays.

        Numba looks only at a function's own file, although it compiles in what that calls from the others.
        """
        return super()._index_key(signature, codegen), LANES, _SOURCES


def compiled(signature: Any = None, nogil: bool = True) -> Callable[[Function], Function]:
    """Compile, and keep the result on disk."""

    def decorate(function: Function) -> Function:
        dispatcher = numba.njit(
            function, nogil=nogil, error_model="numpy", fastmath={"contract"}, no_cfunc_wrapper=True
        )
        with suppress(RuntimeError):  # no folder can be written
            dispatcher._cache = _OptionalCache(function)
        if signature is not None:
            dispatcher.compile(signature)
            dispatcher.disable_compile()
        return cast(Function, dispatcher)

    return decorate


class Emitter:
    """Writes LLVM instructions. Addresses and strides are integers that count bytes."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def at(self, start: Value | int, index: Value | int, stride: Value | int) -> Value:
        return self._builder.add(_index(start), self._builder.mul(_index(index), _index(stride)))

    def smaller(self, first: Value | int, second: Value | int) -> Value:
        first, second = _index(first), _index(second)
        return self._builder.select(self._builder.icmp_signed("<", first, second), first, second)

    @contextmanager
    def loop(self, count: Value | int) -> Iterator[Value]:
        """A loop that runs at least once, and is not unrolled: with all registers in use, that spills."""
        builder, module = self._builder, self._builder.module
        before, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = builder.phi(_INDEX)
        index.add_incoming(_index(0), before)
        yield index
        following, after = builder.add(index, _index(1)), builder.append_basic_block()
        index.add_incoming(following, builder.block)
        repeat = builder.cbranch(builder.icmp_signed("<", following, _index(count)), body, after)
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = (node, hint)  # LLVM tells loops apart by a node that names itself
        repeat.set_metadata("llvm.loop", node)
        builder.position_at_end(after)

    @contextmanager
    def when(self, value: Value, wanted: int) -> Iterator[None]:
        with self._builder.if_then(self._builder.icmp_signed("==", value, _index(wanted))):
            yield

    def integer(self, table: Value, index: Value | int) -> Value:
        return self._builder.load(self._pointer(self.at(table, index, 8), _INDEX))

    def load(self, address: Value, lanes: int = LANES) -> Value:
        return self._builder.load(self._pointer(address, ir.VectorType(_FLOAT, lanes)), align=FLOAT_BYTES)

    def store(self, address: Value, vector: Value) -> None:
        self._builder.store(vector, self._pointer(address, vector.type), align=FLOAT_BYTES)

    def copy(self, target: Value, source: Value, floats: Value) -> None:
        pointers = (self._pointer(address, _FLOAT) for address in (target, source))
        cgutils.raw_memcpy(self._builder, *pointers, floats, FLOAT_BYTES)

    def broadcast(self, address: Value) -> Value:
        single = self.load(address, lanes=1)
        return self.shuffle(single, single, [0] * LANES)

    def constant(self, value: float) -> Value:
        return ir.Constant(ir.VectorType(_FLOAT, LANES), [value] * LANES)

    def add(self, first: Value, second: Value) -> Value:
        return self._builder.fadd(first, second, flags=("contract",))

    def multiply(self, first: Value, second: Value) -> Value:
        return self._builder.fmul(first, second, flags=("contract",))

    def scale(self, vector: Value, factor: float) -> Value:
        return vector if factor == 1 else self.multiply(vector, self.constant(factor))

    def scratch(self, vectors: int) -> Value:
        """The address of room on the stack."""
        room = cgutils.alloca_once(self._builder, ir.VectorType(_FLOAT, LANES), size=vectors)
        return self._builder.ptrtoint(room, _INDEX)

    def accumulator(self) -> Value:
        """A register that starts at zero."""
        return cgutils.alloca_once_value(self._builder, self.constant(0.0))

    def accumulate(self, accumulator: Value, first: Value, second: Value) -> None:
        self._builder.store(self.add(self.read(accumulator), self.multiply(first, second)), accumulator)

    def read(self, accumulator: Value) -> Value:
        return self._builder.load(accumulator)

    def finish(self, accumulator: Value, limits: Value, bias: Value) -> None:
        """Add the float at `bias`, and clamp between the two at `limits`. NaN gets through."""
        value = self.add(self.read(accumulator), self.broadcast(bias))
        for index, beyond in enumerate("<>"):
            limit = self.broadcast(self.at(limits, index, FLOAT_BYTES))
            value = self._builder.select(self._builder.fcmp_ordered(beyond, value, limit), limit, value)
        self._builder.store(value, accumulator)

    def totals(self, vectors: Sequence[Value]) -> Value:
        """The sums over the lanes of four vectors, as one vector of four."""

        def fold(first: Value, second: Value, low: Sequence[int], gap: int) -> Value:
            groups = range(0, LANES, 4)  # shuffles are cheap within four lanes, and dear across them
            picks = [group + index + offset for group in groups for offset in (0, LANES) for index in low]
            lower, upper = ([pick + shift for pick in picks] for shift in (0, gap))
            return self.add(self.shuffle(first, second, lower), self.shuffle(first, second, upper))

        a, b, c, d = vectors
        total = fold(fold(a, b, (0, 1), 2), fold(c, d, (0, 1), 2), (0, 2), 1)
        while (half := total.type.count // 2) >= 4:
            total = self.add(*(self.shuffle(total, total, range(start, start + half)) for start in (0, half)))
        return total

    def paired(self, first: Value, second: Value) -> Value:
        """Two vectors of floats, rounded to bf16, as the lower and upper halves of words."""
        words = ir.VectorType(ir.IntType(32), LANES)
        half_step = ir.Constant(words, [_HALF_STEP] * LANES)
        first, second = (
            self._builder.add(self._builder.bitcast(one, words), half_step) for one in (first, second)
        )
        return self.halves(first, second, 1)

    def halves(self, first: Value, second: Value, half: int) -> Value:
        """Words of the lower (0) or upper (1) halves of those of `first` and `second`, in that order."""
        builder, words = self._builder, ir.VectorType(ir.IntType(32), LANES)
        first, second = (builder.bitcast(vector, words) for vector in (first, second))
        shift, lower, upper = (ir.Constant(words, [value] * LANES) for value in (16, 0xFFFF, 0xFFFF0000))
        if half:
            return builder.or_(builder.lshr(first, shift), builder.and_(second, upper))
        return builder.or_(builder.and_(first, lower), builder.shl(second, shift))

    def split(self, words: Value) -> list[Value]:
        """The bf16 in the words' lower and upper halves, as two vectors of floats."""
        halves = (self.halves(self.constant(0.0), words, half) for half in range(2))
        return [self._builder.bitcast(half, ir.VectorType(_FLOAT, LANES)) for half in halves]

    def assembly(self, text: str, *integers: Value) -> None:
        """An instruction that may read and write memory. It names the `integers` as $0 and $1."""
        binding.initialize_native_asmparser()
        kind = ir.FunctionType(ir.VoidType(), [_INDEX] * len(integers))
        self._builder.asm(kind, text, "r," * len(integers) + "~{memory}", integers, side_effect=True)

    def shuffle(self, first: Value, second: Value, picks: Sequence[int]) -> Value:
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), list(picks))
        return self._builder.shuffle_vector(first, second, mask)

    def _pointer(self, address: Value, kind: Any) -> Value:
        return self._builder.inttoptr(address, kind.as_pointer())


def emitted(write: Callable[..., None]) -> Callable[[tuple[int, ...]], None]:
    """Turn `write(emitter, *integers)` into a function that compiled code calls with a tuple of integers."""

    def declare(_: Any, integers: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = zip(cgutils.unpack_tuple(builder, arguments[0]), integers, strict=True)
            write(
                Emitter(builder), *(context.cast(builder, value, kind, numba.int64) for value, kind in values)
            )
            return context.get_dummy_value()

        return numba.void(integers), generate

    return cast(Callable[[tuple[int, ...]], None], intrinsic(declare))


copy_floats = emitted(Emitter.copy)


def _index(value: Value | int) -> Value:
    return ir.Constant(_INDEX, value) if isinstance(value, int) else value


@intrinsic  # type: ignore[untyped-decorator]
def address(_: Any, array: Any) -> Any:
    """Where an array starts. The caller must keep the array alive for as long as it uses that."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, _INDEX)

    return numba.int64(array), generate


@intrinsic  # type: ignore[untyped-decorator]
def widened(_: Any, stored: Any) -> Any:
    """An array's entry as float32. Arrays of uint16 hold bf16, which NumPy lacks."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if stored == numba.float32:
            return arguments[0]
        # LLVM would use half of each register. llvmlite's own `add` refuses attributes that have values.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        word = builder.zext(arguments[0], ir.IntType(32))
        return builder.bitcast(builder.shl(word, word.type(16)), _FLOAT)

    return numba.float32(stored), generate


@intrinsic  # type: ignore[untyped-decorator]
def narrowed(_: Any, value: Any, array: Any) -> Any:
    """A float32 as an entry for `array`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype == numba.float32:
            return arguments[0]
        word = builder.bitcast(arguments[0], ir.IntType(32))
        return builder.trunc(
            builder.lshr(builder.add(word, word.type(_HALF_STEP)), word.type(16)), ir.IntType(16)
        )

    return array.dtype(numba.float32, array), generate


@intrinsic  # type: ignore[untyped-decorator]
def keep(_: Any, arrays: Any) -> Any:
    """Numba frees an array after its last mention, which for one that is used by `address` must be this."""
    return numba.void(arrays), lambda context, *_: context.get_dummy_value()


@compiled(nogil=False)  # getting the lock back from another worker would take longer than this
def empty(shape: tuple[int, ...]) -> np.ndarray:
    """Float32 that starts on a cache line, so that no vector straddles two."""
    size = 1
    for length in shape:
        size *= length
    room = np.empty(size + CACHE_LINE // FLOAT_BYTES, np.float32)
    start = -address(room) % CACHE_LINE // FLOAT_BYTES
    return room[start : start + size].reshape(shape)
