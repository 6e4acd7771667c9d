import pytest

from jaxfront._jobs.cluster.figures import _speed, _timeline
from tests.figures import workdirs as made
from tests.figures.checks import AWKWARD, column, drawn, numbers


def test_the_timeline_is_of_the_median_pass(tmp_path):
    older, serial = (
        made.cluster(tmp_path / "a", computes=[1, 3, 2, 1, 1]),
        made.cluster(tmp_path / "b", computes=[5], overlap=False),
    )
    (rows,), omitted = numbers(_timeline.FIGURE, older, serial)
    assert {(row.run, *row[2:7]) for row in rows} == {("", True, 12, 3, 8, 16), ("", False, 24, 1, 24, 24)}
    computing = [row[-2:] for row in rows if row.overlap and row.stage == "compute"]
    assert (computing, omitted) == ([(1, 3), (4, 6), (7, 9), (10, 12)], [])


def test_the_timeline_names_all_that_differs_besides_the_overlap(tmp_path):
    paths = made.cluster(tmp_path / "a", k=8, overlap=True), made.cluster(tmp_path / "b", k=64, overlap=False)
    (rows,), _ = numbers(_timeline.FIGURE, *paths)
    assert column(rows, "run") == ["k=8", "k=64"]


def test_the_timeline_says_how_to_get_what_it_lacks(tmp_path):
    _, (resident, alone) = numbers(_timeline.FIGURE, made.cluster(tmp_path / "a", reads=False))
    assert "--memory_mib" in resident
    assert "--nooverlap --workdir" in alone
    tables, (reason,) = numbers(_timeline.FIGURE, made.cluster(tmp_path / "b", computes=[]))
    assert (tables, "holds no iteration" in reason) == ([], True)


def test_the_timeline_of_several_devices_is_the_firsts(tmp_path):
    (rows,), _ = numbers(_timeline.FIGURE, made.cluster(tmp_path / "a", devices=2))
    assert column(rows, "chunk") == [0, 2]


def test_an_absent_peer_is_named_with_its_remedy(tmp_path):
    (rows,), (reason,) = numbers(_speed.FIGURE, made.kmeans_speed(tmp_path / "a", absent=["skm"]))
    times = {row.name: row.seconds_per_pass for row in rows}
    assert times == {"jaxfront (avx2)": 0.1, "faiss 1.16": 0.2, "skm": None}
    assert "pip install skm" in reason
    assert numbers(_speed.FIGURE, made.kmeans_speed(tmp_path / "b", peers=[], absent=["skm"])) == (
        [],
        [reason],
    )


@pytest.mark.parametrize(("ours", "more"), [("cpu", ""), ("cpu,xla", "; but XLA on NVIDIA H200")])
def test_xla_on_an_accelerator_is_not_passed_off_as_a_cpu(tmp_path, ours, more):
    (rows,), _ = numbers(_speed.FIGURE, made.kmeans_speed(tmp_path / "a", environment=made.GPU, ours=ours))
    assert column(rows, "hardware") == [f"Zen, 2 cores{more}"]


def test_a_pass_of_many_chunks_shows_its_start(tmp_path):
    paths = [made.cluster(tmp_path / str(o), computes=[3], chunks=200, overlap=o) for o in (True, False)]
    figure, words = drawn(_timeline.FIGURE, *paths)
    assert "Without overlap: 800 s a pass, 25% of it waiting" in words
    assert "start of a pass of 200 chunks" in words
    assert figure.axes[0].get_xlim() == figure.axes[1].get_xlim() == pytest.approx((0, 97), abs=1)


def test_speed_beside_peers(tmp_path):
    _, words = drawn(_speed.FIGURE, made.kmeans_speed(tmp_path / "a", peers=[AWKWARD], absent=["faiss"]))
    assert "200 (2.00×)" in words
    assert "inertias differ by up to 20%" in words
    assert "Not run: faiss" in words
