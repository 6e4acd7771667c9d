"""How the cache's kernels spread keys over threads, and how those threads reach device memory.

A block is one warpgroup with `KEYS` keys. Each key has a group of eight neighbouring lanes of one warp. A
`[KEYS]` array gives the whole group a copy of its key's element. A `[KEYS, WAYS]` array gives each lane four
runs of four ways, so that a group reads a whole 128-byte line at once. Reducing over the ways takes three
shuffles, and so nothing needs shared memory or a barrier between warps.

Pallas cannot index memory by a vector, so the four accesses here are written twice: as predicated PTX
for a GPU, and as Pallas's own indexing for the interpreter, whose race detector then sees each of them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import fragmented_array, utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jaxfront.pallas._mosaic import READ_ONLY, Layout, Ref, pl, plgpu
from jaxfront.pallas.cache._layout import WAYS

_State = TypeVar("_State")

KEYS = 16
_GROUP = 8  # The lanes of one key
_RUN = 4  # The neighbouring ways of one lane, which one load fetches

_BY_WAY = plgpu.Layout.TILED(
    fragmented_array.Tiling(((16, _GROUP * _RUN), (4, _GROUP * _RUN), (_RUN,))),
    warp_dims=(-5,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)
_BY_KEY = _BY_WAY.reduce(1)
_Index = tuple[jax.Array | int | range, ...]
"""For each axis, a `[KEYS]` array or a number. One axis may have a range, for several words a key."""


def positions() -> jax.Array:
    """The numbers of this block's keys."""
    return lax.axis_index("block") * KEYS + plgpu.layout_cast(lax.iota(jnp.int32, KEYS), _BY_KEY)


def ways() -> jax.Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, (KEYS, WAYS), 1), _BY_WAY)


def across_ways(by_key: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(by_key, (KEYS, WAYS), (0,)), _BY_WAY)


def _each_word(index: _Index) -> Iterator[_Index]:
    return itertools.product(*(part if isinstance(part, range) else [part] for part in index))


def _elements(register: ir.Value) -> list[ir.Value]:
    return [vector.extract(register, [], [i]) for i in range(ir.VectorType(register.type).shape[0])]


def _arrays(index: _Index) -> list[jax.Array]:
    return [part for part in index if isinstance(part, jax.Array)]


def _laid_out(layout: Layout, *arrays: jax.Array) -> list[jax.Array]:
    """Mosaic would hand inlined code a constant array, such as the only bucket, in a layout of its own."""
    return [plgpu.layout_cast(array, layout) for array in arrays]


def _addresses(ref: ir.Value, index: _Index, arrays: Sequence[mgpu.FragmentedArray]) -> Iterator[ir.Value]:
    """For each register of the index's arrays, where its first element points. All sums are in 64 bits."""
    i64 = ir.IntegerType.get_signless(64)
    base = llvm.ptrtoint(i64, llvm.addrspacecast(llvm.PointerType.get(1), utils.memref_ptr(ref)))
    strides, _ = ir.MemRefType(ref.type).get_strides_and_offset()
    for registers in zip(*(array.registers.flat for array in arrays), strict=True):
        address = base
        firsts = (arith.extui(i64, _elements(register)[0]) for register in registers)
        for part, stride in zip(index, strides, strict=True):
            steps = mgpu.c(part, i64) if isinstance(part, int) else next(firsts)
            address = arith.addi(address, arith.muli(steps, mgpu.c(4 * stride, i64)))
        yield address


def _load(ref: Ref, index: _Index, where: jax.Array, space: str) -> jax.Array:
    """One load for each register that `where` touches, and zeros in the others."""
    layout = _BY_KEY if where.ndim == 1 else _BY_WAY

    @plgpu.inline_mgpu(
        arg_types=(READ_ONLY, layout, *[layout] * len(_arrays(index))),
        return_type=plgpu.ShapeDtypeStruct(where.shape, ref.dtype, layout=layout),
    )
    def emit(
        _: object, memory: ir.Value, mask: mgpu.FragmentedArray, *parts: mgpu.FragmentedArray
    ) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        width = 1 if where.ndim == 1 else _RUN
        words = ", ".join(f"${i}" for i in range(width))
        ptx = "".join(f"mov.b32 ${i}, 0;\n" for i in range(width))
        ptx += f"@${width + 1} ld.{space}{f'.v{width}' * (width > 1)}.b32 {{{words}}}, [${width}];"
        result_type = llvm.StructType.get_literal([i32] * width) if width > 1 else i32
        registers = np.empty_like(mask.registers)
        for number, address in enumerate(_addresses(memory, index, parts)):
            wanted = vector.reduction(mask.mlir_dtype, vector.CombiningKind.OR, mask.registers.flat[number])
            loaded = llvm.inline_asm(
                result_type, [address, wanted], ptx, "=r," * width + "l,b", has_side_effects=True
            )
            elements = [llvm.extractvalue(i32, loaded, [i]) for i in range(width)] if width > 1 else [loaded]
            registers.flat[number] = vector.from_elements(ir.VectorType.get((width,), i32), elements)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=mask.layout, _is_signed=utils.is_signed(ref.dtype)
        )

    return emit(ref, *_laid_out(layout, where, *_arrays(index)))


def _store(ref: Ref, index: _Index, values: jax.Array, where: jax.Array) -> None:
    """The first lane of each group stores for it."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[_BY_KEY] * (2 + len(_arrays(index)))))
    def emit(
        _: object,
        memory: ir.Value,
        words: mgpu.FragmentedArray,
        mask: mgpu.FragmentedArray,
        *parts: mgpu.FragmentedArray,
    ) -> None:
        i32 = ir.IntegerType.get_signless(32)
        lane = arith.remui(mgpu.thread_idx(), mgpu.c(_GROUP, i32))
        is_first = arith.cmpi(arith.CmpIPredicate.eq, lane, mgpu.c(0, i32))
        for number, address in enumerate(_addresses(memory, index, parts)):
            (word,), (wanted,) = (_elements(array.registers.flat[number]) for array in (words, mask))
            operands = [address, word, arith.andi(wanted, is_first)]
            llvm.inline_asm(None, operands, "@$2 st.global.b32 [$0], $1;", "l,r,b", has_side_effects=True)

    emit(ref, *_laid_out(_BY_KEY, values, where, *_arrays(index)))


class Memory:
    """Accesses to arrays of 32-bit words. Where `where` is false nothing is touched, and a load gives 0."""

    def read(self, ref: Ref, index: _Index, where: jax.Array) -> list[jax.Array]:
        """`load`, from an array that the kernel never writes."""
        return [_load(ref, word, where, "global.nc") for word in _each_word(index)]

    def load(self, ref: Ref, index: _Index, where: jax.Array) -> list[jax.Array]:
        """A `[KEYS]` array for each word that `index` names."""
        return [_load(ref, word, where, "global") for word in _each_word(index)]

    def load_ways(self, ref: Ref, planes: range, bucket: jax.Array, where: jax.Array) -> list[jax.Array]:
        """A `[KEYS, WAYS]` array for each plane. Ways next to a wanted one may be loaded with it."""
        return [_load(ref, (plane, across_ways(bucket), ways()), where, "global") for plane in planes]

    def store(self, ref: Ref, index: _Index, values: Sequence[jax.Array], where: jax.Array) -> None:
        """Stores a `[KEYS]` array to each word that `index` names, after the group's earlier loads."""
        plgpu.inline_mgpu()(lambda _: utils.warp_barrier())()
        for word, array in zip(_each_word(index), values, strict=True):
            _store(ref, word, array, where)


def _for_each_key(where: jax.Array, step: Callable[[jax.Array, _State], _State], state: _State) -> _State:
    chosen = jnp.argsort(~where)
    return lax.fori_loop(0, where.sum(), lambda turn, state: step(chosen[turn], state), state)


def _of_key(index: _Index, key: jax.Array) -> tuple[pl.Slice | jax.Array, ...]:
    return tuple(
        pl.ds(part.start, len(part)) if isinstance(part, range) else jnp.broadcast_to(part, KEYS)[key]
        for part in index
    )


class InterpretedMemory(Memory):
    """The same accesses, a key at a time."""

    def read(self, ref: Ref, index: _Index, where: jax.Array) -> list[jax.Array]:
        array = ref[...]
        # A read out of bounds gives a word that is sure to be noticed.
        words = (array.at[word].get(mode="fill", wrap_negative_indices=False) for word in _each_word(index))
        return [jnp.where(where, word, 0) for word in words]

    def load(self, ref: Ref, index: _Index, where: jax.Array) -> list[jax.Array]:
        nothing = jnp.zeros((len(list(_each_word(index))), KEYS), ref.dtype)
        return list(
            _for_each_key(where, lambda k, words: words.at[:, k].set(ref[_of_key(index, k)]), nothing)
        )

    def load_ways(self, ref: Ref, planes: range, bucket: jax.Array, where: jax.Array) -> list[jax.Array]:
        def step(key: jax.Array, words: jax.Array) -> jax.Array:
            return words.at[:, key].set(ref[_of_key((planes, bucket), key)])

        words = _for_each_key(where.any(1), step, jnp.zeros((len(planes), KEYS, WAYS), ref.dtype))
        return list(jnp.where(where.reshape(1, KEYS, -1, _RUN).any(3).repeat(_RUN, 2), words, 0))

    def store(self, ref: Ref, index: _Index, values: Sequence[jax.Array], where: jax.Array) -> None:
        words = jnp.stack(values, 1) if any(isinstance(part, range) for part in index) else values[0]

        def step(key: jax.Array, _: None) -> None:
            ref[_of_key(index, key)] = words[key]

        _for_each_key(where, step, None)
