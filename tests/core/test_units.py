from jaxfront._core._units import format_nbytes, format_seconds


def test_a_size_takes_the_largest_unit_that_it_fills():
    sizes = {0: "0 B", 1023: "1023 B", 1024: "1 KiB", 3 * 2**29: "1.5 GiB", 2**50: "1024 TiB"}
    assert {nbytes: format_nbytes(nbytes) for nbytes in sizes} == sizes


def test_a_time_keeps_four_digits():
    times = {0: "0 us", 2.5e-8: "0.025 us", 1e-3: "1 ms", 0.123456: "123.5 ms", 90: "90 s"}
    assert {seconds: format_seconds(seconds) for seconds in times} == times
