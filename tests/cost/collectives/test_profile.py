import concurrent.futures
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxfront import InputError, cost
from jaxfront.cost._collectives import _profile
from jaxfront.cost._collectives.fit._shape import _lowest_isotonic

SIZES = 2 ** np.arange(10, 31)


def line(nbytes):
    return 2e-5 + nbytes / 1e11


def measured(sizes, times, op="all_reduce", devices=8, per_node=8, **more):
    return [cost.Measurement(op, n, devices, per_node, t, **more) for n, t in zip(sizes, times, strict=True)]


def ask(profile, nbytes):
    return profile.predict("all_reduce", nbytes, devices=8)


@pytest.fixture(scope="module")
def profile():
    return cost.fit_profile(measured(SIZES, line(SIZES)))


@pytest.mark.parametrize(
    ("nbytes", "source"),
    [
        (0, "extrapolated"),
        (1023, "extrapolated"),
        (1024, "measured"),
        (3_000_000, "interpolated"),
        (2**30, "measured"),
        (2**30 + 1, "extrapolated"),
        (2**35, "extrapolated"),
        (2**70, "extrapolated"),
    ],
)
def test_a_straight_line_is_recovered_at_any_payload(profile, nbytes, source):
    answer = ask(profile, nbytes)
    assert (answer.source, type(answer.seconds)) == (source, float)
    assert answer.seconds == pytest.approx(line(nbytes), rel=0.01 if nbytes > 2**30 else 1e-9)
    assert answer.low <= answer.seconds <= answer.high < 1.05 * answer.seconds


@given(
    st.dictionaries(st.integers(1, 2**40) | st.integers(2**20, 2**20 + 99), st.floats(1e-7, 1e3), min_size=1)
)
def test_any_points_give_rising_answers_inside_their_band(points):
    profile = cost.fit_profile(measured(points, points.values()))
    knots = profile.curves[0]._knots
    sizes = np.array(knots.nbytes)
    asked = np.sort(np.r_[sizes, np.nextafter(sizes, 0), np.nextafter(sizes, np.inf), sizes * 1.3])
    answer = ask(profile, asked)
    assert answer.seconds[0] >= 0
    assert np.all(np.diff(answer.seconds) >= 0)
    within = asked <= sizes[-1]
    np.testing.assert_allclose(
        answer.seconds[within], np.interp(asked[within], sizes, knots.seconds), 1e-9, 1e-20
    )
    assert set(asked[answer.source == "measured"]) == set(points)
    if len(points) > 2:
        assert np.all((answer.low >= 0) & (answer.low <= answer.seconds) & (answer.seconds <= answer.high))
    else:
        assert answer.low is answer.high is None


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6))
def test_the_monotone_fit_has_the_least_absolute_error(values):
    rising = itertools.combinations_with_replacement(range(5), len(values))
    least = np.abs(np.array(list(rising)) - values).sum(1).min()
    assert np.abs(_lowest_isotonic(np.array(values)) - values).sum() == least


def test_an_array_gets_the_answers_of_its_elements(profile):
    asked = np.random.default_rng(0).integers(0, 2**32, (3, 9000)).T
    answers = ask(profile, asked)
    for index in [(0, 0), (8999, 2), (5000, 1)]:
        assert ask(profile, asked[index]) == cost.Prediction(
            *(part[index] for part in vars(answers).values())
        )
    assert ask(profile, []).seconds.shape == (0,)


@pytest.mark.parametrize("slow", [-1, -2, -3])
def test_one_slow_point_does_not_set_the_tail(slow):
    times = line(SIZES)
    times[slow] *= 2.5
    answer = ask(cost.fit_profile(measured(SIZES, times)), 2**34)
    assert answer.low <= line(2**34) <= answer.high
    assert slow == -1 or answer.seconds == pytest.approx(line(2**34), rel=0.05)


@pytest.mark.parametrize(("small_latency", "large_latency"), [(2e-4, 3e-3), (2e-3, 0)])
def test_the_tail_follows_large_sizes_that_have_their_own_latency(small_latency, large_latency):
    def truth(nbytes):
        return np.where(nbytes < 2**22, small_latency, large_latency + nbytes / 1.5e10)

    sizes = SIZES[: 18 if large_latency else 20]
    answer = ask(cost.fit_profile(measured(sizes, truth(sizes))), 8 * sizes[-1])
    assert answer.seconds == pytest.approx(truth(8 * sizes[-1]), rel=0.08 if large_latency else 0.04)


def test_a_sweep_of_large_sizes_alone_falls_to_its_latency():
    answer = ask(cost.fit_profile(measured(SIZES[-4:], line(SIZES[-4:]))), 2**20)
    assert answer.seconds == pytest.approx(line(2**20))
    assert answer.high >= line(SIZES[-4])


def test_a_sweep_that_never_shows_its_bandwidth_has_a_wide_band():
    answer = ask(cost.fit_profile(measured(SIZES[:5], [2e-5] * 5)), 2**24)
    assert answer.high >= 2e-5 * 2**10


def test_the_band_follows_the_noise_along_a_curve():
    sizes = np.arange(1, 601) * 2**14
    noise = np.where(sizes < sizes[300], 0.2, 0.01)
    first, again = line(sizes) * np.random.default_rng(0).lognormal(0, noise, (2, 600))
    answer = ask(cost.fit_profile(measured(sizes, first)), sizes)
    inside, width = (answer.low <= again) & (again <= answer.high), np.log(answer.high / answer.low)
    assert 0.82 < inside[:300].mean() < 0.97
    assert np.median(width[:250]) > 5 * np.median(width[350:])


def test_repeats_merge_by_their_median_and_size_0_is_left_out():
    with pytest.warns(UserWarning, match="size 0"):
        (curve,) = cost.fit_profile(measured([8, 8, 8, 0], [1.0, 2.0, 90.0, 0.1])).curves
    assert (curve.nbytes, curve.seconds) == ((8,), (2.0,))


def test_files_are_pooled_only_when_asked():
    both = measured([8], [1.0], origin="a.log") + measured([8], [3.0], origin="b.log")
    with pytest.raises(InputError, match=r"a\.log and b\.log"):
        cost.fit_profile(both)
    assert ask(cost.fit_profile(both, pool=True), 8).seconds == 2


def test_an_unmeasured_group_is_an_error_unless_the_analytical_model_is_asked_for():
    profile = cost.fit_profile(
        measured([8], [1.0]) + measured([8], [2.0], per_node=4) + measured([8], [3.0], "reduce")
    )
    network = cost.Network(cost.Link(1e9, 0))
    everything = r"all_reduce on 8 \(4 per node\), 8 \(8 per node\) devices; reduce on 8"
    for op, devices in [("all_reduce", 4), ("broadcast", 8), ("gather", 8)]:
        with pytest.raises(InputError, match=everything):
            profile.predict(op, 8, devices=devices)
    with pytest.raises(InputError, match="several layouts"):
        ask(profile, 8)
    assert profile.predict("all_reduce", 8, devices=8, devices_per_node=4, analytical=network).seconds == 2
    assert profile.predict("all_reduce", 1e9, devices=2, analytical=network) == cost.Prediction(
        1, "analytical"
    )
    assert [profile.covers("reduce", devices=8, devices_per_node=n) for n in (None, 4, 16)] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("nbytes", [-1, float("nan"), np.inf, "1MB", None, True, [1, -2], [[1], [1, 2]], 1j])
def test_bad_payloads_are_refused(profile, nbytes):
    ask(profile, 1)
    with pytest.raises(InputError, match="nbytes"):
        ask(profile, nbytes)


@pytest.mark.parametrize(
    "bad",
    [
        {"op": "sum"},
        {"nbytes": -1},
        {"devices": 0},
        {"devices_per_node": None},
        {"seconds": 0},
        {"seconds": np.nan},
    ],
)
def test_bad_measurements_are_refused(bad):
    with pytest.raises(InputError, match=f"^{next(iter(bad))} is"):
        cost.Measurement(
            **{"op": "reduce", "nbytes": 8, "devices": 2, "devices_per_node": 2, "seconds": 1} | bad
        )


@pytest.mark.parametrize("measurements", [[], "a.csv", [[]], None])
def test_a_fit_needs_measurements(measurements):
    with pytest.raises(InputError, match="measurements"):
        cost.fit_profile(measurements)


def test_the_memo_is_bounded_and_right_under_threads(profile, monkeypatch):
    monkeypatch.setattr(_profile, "_MEMO_SIZE", 32)
    small = pickle.loads(pickle.dumps(profile))
    asked = np.random.default_rng(0).integers(1, 64, 1000) * 100_003
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda nbytes: ask(small, nbytes).seconds, asked.tolist()))
    assert answers == ask(profile, asked).seconds.tolist()
    assert small.cache_info().currsize == 32
    assert small.cache_info().hits > 100


def test_a_saved_profile_loads_equal_and_an_altered_one_is_refused(profile, tmp_path):
    path = tmp_path / "new" / "profile.json"
    profile.save(path)
    assert cost.Profile.load(path) == profile
    path.write_text(path.read_text().replace("1024", "1025"))
    with pytest.raises(InputError, match="checksum"):
        cost.Profile.load(path)
