from jaxfront.determinism import find_logs, log_name


def test_logs_are_found_in_the_order_of_their_processes(tmp_path):
    names = [log_name(process) for process in (None, 0, 9, 10)]
    assert names[:2] == ["fingerprints.jsonl", "fingerprints.process-0.jsonl"]
    for name in *names, "metrics.jsonl":
        (tmp_path / name).touch()
    assert find_logs(tmp_path) == [tmp_path / name for name in names]
    assert find_logs(tmp_path / "missing") == []
