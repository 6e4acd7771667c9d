"""The shared suite of the cache's ops, on the PTX that an H100 would be given."""

import pytest

from tests.embedding.cache import test_ops as suite
from tests.pallas.cache.emulated import EmulatedCache


@pytest.fixture
def ops(compile_for):
    return EmulatedCache(compile_for, "h100")


@pytest.fixture
def other_than_cpu(ops):
    return ops


test_the_model = suite.test_slots_and_victims_are_those_of_the_model
test_a_wrapped_clock = suite.test_the_oldest_row_leaves_after_the_clock_wraps
test_awkward_directories = suite.test_awkward_directories_give_the_same_bits_in_every_implementation
test_an_overfull_bucket = suite.test_a_bucket_with_more_misses_than_ways_takes_the_first_ones
