"""The cache's kernels, compiled for a GPU and run by the PTX emulator."""

import functools

import jax
import numpy as np

from jaxfront.embedding._cache.device._directory import pallas_lookup
from jaxfront.embedding._cache.policy._names import POLICIES
from jaxfront.pallas.cache import _evict
from jaxfront.pallas.cache._lanes import KEYS
from jaxfront.pallas.cache._layout import KEY_WORDS, PLANES, STAMP, WAYS, Tick
from tests.pallas import ptx_emulator

_OPS = {None: "evict"} | {policy: f"lookup under {name}" for policy, name in enumerate(POLICIES)}
_PROGRAMS = {}


class EmulatedCache:
    """Works in place, on NumPy arrays. `edit` may plant a fault in the PTX."""

    keys_a_test = 360

    def __init__(self, compile_for, gpu, edit=lambda ptx: ptx):
        self._compile_for, self._gpu, self._edit = compile_for, gpu, edit
        self.sectors = None

    def program(self, buckets, keys, policy=None):
        """`lookup` under a policy, or else `evict`, with the directory donated."""
        if (request := (self._gpu, buckets, keys, policy)) not in _PROGRAMS:
            lookup = functools.partial(pallas_lookup, policy=policy)
            op = functools.partial(_evict.evict if policy is None else lookup, interpret=False)
            shapes = (PLANES, buckets, WAYS), (keys, KEY_WORDS), (keys,), ()
            *arrays, word = (jax.ShapeDtypeStruct(shape, np.uint32) for shape in shapes)
            name = f"{_OPS[policy]}, {buckets * WAYS:,} slots"
            _PROGRAMS[request] = self._compile_for(
                self._gpu, op, *arrays, Tick(word, word), donate_argnums=0, name=name
            )
        return _PROGRAMS[request]

    def _run(self, program, teams, tick, **arrays):
        """A kernel's parameters are its arrays, in the order of their first use. LFU uses no `tick.now`."""
        (kernel,) = program.kernels
        words = [np.array([word], np.uint32) for word in tick][: kernel.ptx.count(".param .") - len(arrays)]
        counts = ptx_emulator.run(self._edit(kernel.ptx), -(-teams // KEYS), [*words, *arrays.values()])
        self.sectors = dict(zip(arrays, counts[len(words) :].tolist(), strict=True))

    def lookup(self, directory, keys, counts, tick, policy):
        slots = np.full(len(keys), -2, np.int32)
        program = self.program(directory.shape[1], len(keys), policy)
        self._run(program, len(keys), tick, keys=keys, counts=counts, directory=directory, slots=slots)
        return directory, slots

    def evict(self, directory, keys, scores, tick):
        slots, victims = np.full(len(keys), -1, np.int32), np.zeros((len(keys), STAMP), np.uint32)
        queues = jax.jit(_evict._queues, static_argnums=1)(keys, directory.shape[1])
        starts, order, homes = map(np.asarray, queues)
        self._run(
            self.program(directory.shape[1], len(keys)),
            len(starts) - 1,
            tick,
            starts=starts,
            homes=homes,
            directory=directory,
            order=order,
            keys=keys,
            scores=scores,
            victims=victims,
            slots=slots,
        )
        return directory, slots, victims
