from jaxfront._run.figures._find import find_workdirs
from tests.figures import workdirs as made


def test_workdirs_are_found_once_each_and_in_the_order_of_their_numbers(tmp_path):
    names = ["rate=0.05", "rate=0.1", "size=64", "size=512"]
    paths = [made.workdir(tmp_path / "sweep" / name, "train", None, {}) for name in names]
    made.workdir(tmp_path / ".hidden", "train", None, {})
    (tmp_path / "sweep" / "loop").symlink_to(tmp_path)
    assert find_workdirs([str(tmp_path)]) == paths
    assert find_workdirs([str(paths[2]), str(tmp_path)]) == [paths[2], *paths[:2], paths[3]]
