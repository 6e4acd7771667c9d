"""Random sequences of every operation, on a table and on a dictionary."""

import dataclasses
import functools
import tempfile
from pathlib import Path

import numpy as np
import optax
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from jaxfront import embedding

EXTREMES = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, 2**32 + 1, 2**40 + 1]
IDS = st.one_of(
    st.builds(lambda start, n: list(range(start, start + n)), st.integers(0, 300), st.integers(129, 250)),
    st.lists(st.sampled_from(EXTREMES), max_size=12),
    st.builds(lambda id_, n: [id_] * n, st.sampled_from(EXTREMES), st.integers(1, 250)),
    st.builds(lambda n: [high << 32 for high in range(-n, n)], st.integers(1, 120)),
)
FEATURES = st.sampled_from(["a", "b"])
TIERS = st.fixed_dictionaries(
    {
        "cache_rows": st.sampled_from([1, 256]),
        "policy": st.sampled_from(["lru", "lfu", "decay"]),
        "host_rows": st.sampled_from([None, 0, 60]),
    }
)
# The state adds up the gradients and the row steps by that sum, so small whole numbers stay exact.
OPTIMIZER = optax.sgd(1.0, momentum=1.0)


@dataclasses.dataclass
class Key:
    frequency: int = 0
    version: int = 0
    row: float | None = None
    state: float = 0


def column(values):
    return np.repeat(np.array(values, np.float32).reshape(-1, 1), 4, axis=1)


def gradient_of(id_):
    return 1 + id_ % 7


class Machine(RuleBasedStateMachine):
    def __init__(self, implementation, folder):
        super().__init__()
        self.implementation, self.folder = implementation, Path(tempfile.mkdtemp(dir=folder))
        self.keys, self.step, self.open = {}, 0, []

    def options(self, tiers):
        disk = None if tiers["host_rows"] is None else self.folder
        if self.implementation == "xla":  # It compiles for each size. test_training.py has larger ones.
            tiers = {**tiers, "cache_rows": 1}
        return {**tiers, "disk": disk, "optimizer": OPTIMIZER, "implementation": self.implementation}

    def row(self, key):
        return self.keys.get(key, Key()).row

    def check_rows(self, found, feature, ids):
        np.testing.assert_array_equal(found, column([self.row((feature, id_)) or 0 for id_ in ids]))

    def check_batch(self, batch, feature, ids):
        self.check_rows(np.asarray(batch.rows)[batch._positions[feature][: len(ids)]], feature, ids)

    def count(self, batch, feature, ids):
        for id_ in ids:
            key = self.keys.setdefault((feature, id_), Key())
            key.frequency += 1
            if key.row is None:
                key.version, key.row = self.step, 0 if key.frequency >= self.min_count else None
        self.check_batch(batch, feature, ids)
        grads = np.zeros(batch.rows.shape, np.float32)
        grads[batch._positions[feature][: len(ids)]] = column([gradient_of(id_) for id_ in ids])
        held = {(feature, id_) for id_ in ids if self.row((feature, id_)) is not None}
        self.open.append((batch, grads, held))

    @initialize(tiers=TIERS, min_count=st.sampled_from([1, 2]))
    def create(self, tiers, min_count):
        self.table = embedding.Table(4, initializer=0, min_count=min_count, **self.options(tiers))
        self.table.write({"a": [], "b": []}, dict.fromkeys("ab", column([])))
        self.min_count = min_count

    @rule(feature=FEATURES, ids=IDS, masked=st.sampled_from([[], [5000, 0]]), as_a_bag=st.booleans())
    def lookup(self, feature, ids, masked, as_a_bag):
        given = {"ids": ids + masked, "mask": [True] * len(ids) + [False] * len(masked)}
        given |= {"lengths": [len(ids)]} if as_a_bag else {}
        self.count(
            self.table.lookup(**{name: {feature: value} for name, value in given.items()}), feature, ids
        )

    @rule(feature=FEATURES, ids=IDS)
    def make_bad_calls(self, feature, ids):
        with pytest.raises(ValueError, match="float64"):
            self.table.lookup({feature: ids, "c": [0.5]})
        for batch, *_ in self.open[:1]:
            with pytest.raises(ValueError, match="grads is"):
                self.table.update(batch, np.ones((len(batch.rows), 5), np.float32))

    @rule(feature=FEATURES, ids=IDS)
    def evaluate(self, feature, ids):
        self.check_batch(self.table.lookup({feature: ids}, insert=False), feature, ids)
        self.check_rows(self.table.read({feature: ids})[feature], feature, ids)

    @rule(first=st.integers(0, 9), together=st.integers(1, 2))
    def update(self, first, together):
        chosen = [self.open.pop(first % len(self.open)) for _ in range(min(together, len(self.open)))]
        if not chosen:
            return
        batches, grads, held = zip(*chosen, strict=True)
        self.table.update(batches, grads)
        self.step += 1
        for name in set().union(*held):
            if self.row(name) is not None:
                key = self.keys[name]
                key.state += gradient_of(name[1]) * sum(name in names for names in held)
                key.row, key.version = key.row - key.state, self.step

    @rule(feature=FEATURES, examples=st.lists(IDS, min_size=2, max_size=4))
    def train_and_break(self, feature, examples):
        batches = self.table.prefetch(examples, ids=lambda ids: {feature: ids})
        for _, (batch, ids) in zip(examples[1:], batches, strict=False):
            self.count(batch, feature, ids)
            self.update(-1, 1)

    @rule(feature=FEATURES, ids=IDS, version=st.none() | st.integers(0, 20))
    def write_or_import(self, feature, ids, version):
        numbers = np.arange(len(ids))
        if version is None:
            self.table.write({feature: ids}, {feature: column(numbers)})
        else:
            version = min(version, self.step)
            counters = {"frequencies": {feature: numbers}, "versions": {feature: np.full(len(ids), version)}}
            self.table.import_arrays({feature: ids}, {feature: column(numbers)}, **counters)
        for number, id_ in enumerate(ids):
            key = self.keys.setdefault((feature, id_), Key())
            key.row, key.version = number, self.step
            if version is not None:
                key.frequency, key.version = number, version

    def forget(self, names, reported):
        assert reported == sum(self.keys.pop(name).row is not None for name in names)

    @rule(feature=FEATURES, ids=IDS)
    def delete(self, feature, ids):
        self.forget(self.keys.keys() & {(feature, id_) for id_ in ids}, self.table.delete({feature: ids}))

    @rule(max_age=st.integers(1, 6), min_norm=st.sampled_from([None, 2, 9]))
    def expire(self, max_age, min_norm):
        expired = [
            name
            for name, key in self.keys.items()
            if self.step - key.version > max_age
            or (key.row is not None and 2 * abs(key.row) < (min_norm or 0))
        ]
        self.forget(expired, self.table.expire(max_age=max_age, min_norm=min_norm))

    @rule(incremental=st.sampled_from([True, True, False]), tiers=st.none() | TIERS)
    def save_and_perhaps_restore(self, incremental, tiers):
        self.table.save(self.folder / "checkpoint", incremental=incremental)
        if tiers is not None:
            self.table, self.open = (
                embedding.Table.restore(self.folder / "checkpoint", **self.options(tiers)),
                [],
            )

    @invariant()
    def holds_what_the_dictionary_holds(self):
        assert self.table.step == self.step
        assert len(self.table) == sum(key.row is not None for key in self.keys.values())
        for feature in "ab":
            keys = {id_: key for (name, id_), key in sorted(self.keys.items()) if name == feature}
            assert self.table.ids(feature).tolist() == [
                id_ for id_, key in keys.items() if key.row is not None
            ]
            _, values, frequencies, versions = (
                a[feature] for a in self.table.export_arrays({feature: list(keys)})
            )
            self.check_rows(values, feature, keys)
            assert frequencies.tolist() == [key.frequency for key in keys.values()]
            assert versions.tolist() == [key.version for key in keys.values()]
        assert len(self.table._store.shards[0].index) == len(self.keys)


@pytest.mark.parametrize(
    ("implementation", "examples"), [("cpu", 15), pytest.param("xla", 5, marks=pytest.mark.slow)]
)
def test_any_sequence_of_operations_matches_a_dictionary(implementation, examples, tmp_path):
    machine = functools.wraps(Machine, updated=())(lambda: Machine(implementation, tmp_path))
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=40))
