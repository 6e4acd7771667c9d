import pytest

from jaxfront._io.store._document import Format, read_document


@pytest.mark.parametrize("content", [b"", b'{"format": ', b"\xff\xff", b"[" * 10**6], ids=len)
def test_what_is_not_json_is_refused_by_name(tmp_path, content):
    (path := tmp_path / "results.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"results\.json"):
        read_document(path, Format("jaxfront.results", 1))
