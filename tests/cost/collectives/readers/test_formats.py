import gzip
import json
import os
import pathlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxfront import InputError, cost

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*(Skipped the title|decimal commas|size 0)")

HEADER = """\
#                                                    out-of-place                       in-place
#     size    count    type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#      (B)  (elements)                          (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
"""
ROWS = """\
         0        0   float     sum      -1     0.20    0.00    0.00      0     0.20    0.00    0.00      0
      1024      256   float     sum      -1    25.00    0.04    0.06      0    24.00    0.04    0.06      0
   8000000  2000000   float     sum      -1    200.0   40.00   60.00    N/A    160.0   50.00   75.00    N/A
"""
RANKS = "".join(
    f"#  Rank {rank:2} Group  0 Pid  71{rank} on  node-{rank // 2} device  {rank % 2} [0x1b] NVIDIA H200\n"
    for rank in range(4)
)
START = "# Collective test starting: all_reduce_perf\n# nThread 1 nGpus 1 minBytes 1 maxBytes 8000000\n"
END = "# Avg bus bandwidth    : 20.02\n# Collective test concluded: all_reduce_perf\n"
LOG = START + RANKS + HEADER + ROWS + END
INFO = "node-0:710:710 [0] NCCL INFO Connected all rings 2 4 float 1.0 2.0 3.0\n"
EXPECTED = [
    cost.Measurement("all_reduce", 1024, 4, 2, 25e-6),
    cost.Measurement("all_reduce", 8e6, 4, 2, 2e-4),
]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "timings"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return cost.read_measurements(path, **options)

    return read


def prefixed(prefix):
    return "".join(prefix + line for line in LOG.splitlines(keepends=True))


LAYOUTS = {
    "current": LOG,
    "indented": prefixed("    "),
    "mpirun": prefixed("[1,0]<stdout>:"),
    "srun": prefixed(" 0: "),
    "timestamps": prefixed("2025-03-01T10:00:07.1Z "),
    "no comment marks": LOG.replace("# ", " "),
    "Windows": LOG.replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(LOG.encode()),
    "log lines": LOG.replace("      1024", INFO + "      1024"),
    "log inside a row": LOG.replace("-1    25.00", f"-1{INFO}{INFO}    25.00"),
    "log inside a tagged row": prefixed(" 0: ").replace("-1    25.00", f"-1{INFO} 0:    25.00"),
    "log inside an MPICH row": prefixed("[0] ").replace("-1    25.00", f"-1[0] {INFO}[0]    25.00"),
    "log before each set of times": LOG.replace("-1    25.00", f"-1{INFO}    25.00").replace(
        "0    24.00", f"0{INFO}    24.00"
    ),
    "log against the type": LOG.replace("redop    root", "")
    .replace("     sum      -1    25.00", f"{INFO}    25.00")
    .replace("sum      -1", ""),
    "dots that elide nothing": LOG.replace(HEADER, "Warming up...\n" + HEADER),
    "colors": LOG.replace("   8000000  ", "\x1b[32m8000000  "),
    "no bandwidths": LOG.replace("25.00    0.04    0.06", "25.00     N/A     N/A"),
    "a column after the time": LOG.replace("time ", "time stdev ")
    .replace("25.00", "25.00 1.0")
    .replace("200.0", "200.0 3.0"),
    "no root": LOG.replace("root", "")
    .replace(" -1 ", " ")
    .replace("#wrong", "error")
    .replace("Group  0", ""),
    "blank redop": LOG.replace("sum", ""),
    "no redop or root": LOG.replace("redop    root", "").replace("sum      -1", ""),
    "more columns": LOG.replace("root", "root algo")
    .replace(" -1", " -1 RING")
    .replace("#wrong\n", "#wrong at\n"),
    "one host name for both nodes": LOG.replace("node-1", "node-0"),
    "one visible device to a process": LOG.replace("device  1 [0x1b]", "device  0 [0x43]"),
    "milliseconds": LOG.replace("(us)", "(ms)").replace("25.00", "0.025").replace("200.0", "2e-01"),
    "an echoed command": "$ mpirun -np 4 build/all_reduce_perf -b 1\n" + RANKS + HEADER + ROWS,
    "named at its end": RANKS + HEADER + ROWS + END,
    "after a failed run": START.replace("all_reduce", "broadcast") + RANKS + LOG,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_nccl_tests_gives_the_same_measurements(read, layout):
    assert read(LAYOUTS[layout]) == EXPECTED


def test_the_first_layout_is_in_milliseconds(read):
    text = "# bytes N type op time algbw busbw res\n 8000000 2000000 float sum 0.2 40.00 60.00 0e+00"
    assert read(text, op="all_reduce", devices=4, devices_per_node=2) == EXPECTED[1:]


def test_each_run_in_a_file_keeps_its_own_operation_and_devices(read):
    gather = LOG.replace("all_reduce", "alltoall").replace("60.00", "30.00")
    gather = gather.replace("node-1 device  ", "node-0 device 1")
    found = read(LOG + gather)
    assert [(m.op, m.devices_per_node) for m in found] == [("all_reduce", 2)] * 2 + [("all_to_all", 4)] * 2
    assert read(LOG + gather, op="all_reduce") == EXPECTED
    with pytest.warns(UserWarning, match="Skipped the run of hypercube_perf"):
        assert read(LOG.replace("all_reduce", "hypercube") + LOG) == EXPECTED


def test_split_communicators_count_one_group(read):
    log = (
        LOG.replace("1 Group  0", "1 Group  1").replace("3 Group  0", "3 Group  1").replace("60.00", "40.00")
    )
    assert {(m.devices, m.devices_per_node) for m in read(log)} == {(2, 1)}


def test_what_a_log_leaves_out_is_given_or_proved(read):
    assert read(HEADER + ROWS, op="AllReduce", devices=4, devices_per_node=2) == EXPECTED
    one_process = LOG.replace(RANKS, "").replace("nGpus 1", "nGpus 4")
    assert {(m.devices, m.devices_per_node) for m in read(one_process)} == {(4, 4)}
    two = one_process.replace("nGpus 4", "nGpus 2").replace("60.00", "40.00")
    assert read(two + one_process, devices=4) == read(one_process)
    assert read((RANKS + HEADER + ROWS) * 2, op="all_reduce") == EXPECTED * 2


def test_what_is_stated_overrules_lines_that_the_bandwidths_contradict(read):
    built = "Linking build/sendrecv_perf\n" + RANKS + HEADER + ROWS
    assert read(built, op="all_reduce") == EXPECTED
    cut = LOG.replace(RANKS, RANKS[: len(RANKS) // 2])
    assert read(cut, devices=4, devices_per_node=2) == EXPECTED


def test_before_2020_both_bandwidths_of_an_all_gather_were_the_bus_s(read):
    header = "# size count type time algbw busbw error\n# (B) (elements) (us) (GB/s) (GB/s)\n"
    found = read(RANKS + header + "8000000 500000 float 200.0 30.00 30.00 0e+00", op="all_gather")
    assert found == [cost.Measurement("all_gather", 8e6, 4, 2, 2e-4)]


AICONFIGURATOR = "device,kernel_source,op_name,num_gpus,message_size,latency,nccl_dtype\n"
UNCLEAR_NODES = {
    "ranks left out": LOG.replace(RANKS.splitlines()[2], "..."),
    "ranks that look alike": LOG.replace("node-1", "node-0").replace("device  1", "device  0"),
    "one name, and other buses": LOG.replace("node-1 device  0 [0x1b]", "node-0 device  0 [0x2b]").replace(
        "node-1 device  1 [0x1b]", "node-0 device  1 [0x2c]"
    ),
    "uneven nodes": LOG.replace("node-1 device  1", "node-2 device  1"),
    "a large group": "op,nbytes,devices,seconds\nall_reduce,8,16,1",
    "nodes of four": AICONFIGURATOR + "NVIDIA GB200,NCCL,all_reduce,8,8,1,half",
}


@pytest.mark.parametrize("name", UNCLEAR_NODES)
def test_nodes_that_a_file_does_not_show_must_be_given(read, name):
    with pytest.raises(InputError, match="devices_per_node="):
        read(UNCLEAR_NODES[name])
    assert {one.devices_per_node for one in read(UNCLEAR_NODES[name], devices_per_node=2)} == {2}


def test_runs_that_differ_are_merged_only_on_request(read):
    assert cost.fit_profile(read(LOG + LOG.replace("200.0", "210.0"))).curves[0].seconds[1] == 205e-6
    two_settings = read(LOG + LOG.replace("200.0", "280.0"))
    with pytest.raises(InputError, match=r"line 22.*line 8.*pool=True"):
        cost.fit_profile(two_settings)
    assert cost.fit_profile(two_settings, pool=True).curves[0].seconds[1] == pytest.approx(240e-6)


def test_a_run_that_was_stopped_gives_the_sizes_that_it_finished(read):
    stopped = LOG.replace(END, "16000000 4000000 float sum -1node-0: Test NCCL failure common.cu:1005\n")
    assert (read(stopped), read(stopped + LOG)) == (EXPECTED, 2 * EXPECTED)


@pytest.mark.parametrize(
    ("text", "per_node"),
    [
        (LOG.replace(" time", " cputime"), 2),
        (LOG.replace("0.06      0", "0.06     17"), 2),
        (LOG.replace("      1024", "512 128 float sum -1 2,5 0,1 0,1 0\n1024"), 2),
        (LOG.replace("60.00", "50.00"), 2),
        (LOG.replace("node-1", "node-0"), 4),
        (UNCLEAR_NODES["ranks left out"], 2),
        ("op,nbytes,devices,seconds\nall_reduce,1024,4,25e-6\nall_reduce,8e6,4,2e-4\nmean,4e6,4,1", 4),
    ],
)
def test_as_written_doubts_nothing(tmp_path, text, per_node):
    (tmp_path / "timings").write_text(text)
    with pytest.warns(UserWarning, match="Skipped"):
        (curve,) = cost.read_profile(tmp_path / "timings", as_written=True).curves
    assert (curve.devices, curve.devices_per_node, curve.seconds) == (4, per_node, (25e-6, 2e-4))


def test_a_row_of_totals_is_no_timing(read):
    with pytest.warns(UserWarning, match="Skipped the rows of 'Total'"):
        (one,) = read("op,nbytes,devices,seconds\nall_reduce,1024,4,0.5\nTotal,1024,,0.5")
    assert (one.nbytes, one.seconds) == (1024, 0.5)


def nccl_json():
    """Two processes with two devices each, of which the file lists the first."""

    def result(size, time, algbw, busbw):
        timing = {"time": time, "alg_bw": algbw, "bus_bw": busbw, "nwrong": 0.0}
        labels = {"size": size, "count": size // 4, "type": "float", "redop": "sum", "root": "    -1"}
        return labels | {"out_of_place": timing, "in_place": timing | {"time": 1.0}}

    device = {"group": 0, "pid": 7, "device": 0, "device_hex": "0000:1b:00", "device_info": "NVIDIA H200"}
    devices = [{"rank": 2 * node, "hostname": f"node-{node}", **device} for node in range(2)]
    document = {
        "version": 2,
        "args": ["./build/all_reduce_perf", "-g", "2", "-J", "out.json"],
        "env": ["LAST=broadcast_perf"],
        "config": {"nthreads": 1, "ngpus": 2, "devices": devices},
        "results": [result(0, 0.2, "nan", "nan"), result(1024, 25, 0.04, 0.06), result(8000000, 200, 40, 60)],
        "out_of_bounds": {"count": 0, "okay": "true"},
    }
    return json.dumps(document)


def test_nccl_tests_json_reads_as_its_table_does(read, tmp_path):
    assert read(nccl_json()) == read(nccl_json().replace("node-1", "node-0")) == EXPECTED
    assert cost.read_profile(tmp_path / "timings").curves[0].seconds == (25e-6, 2e-4)


VIDUR = """\
,time_stats.all_reduce.mean,time_stats.all_reduce.median,rank,num_workers,size,collective,devices_per_node
0,0.5,0.025,0,4,1024,all_reduce,2
1,0.7,0.2,0,4,8000000,all_reduce,2
"""
TABLES = {
    "Vidur": VIDUR,
    "capitals and a title": "Cluster A\n" + VIDUR.upper(),
    "decimal commas": VIDUR.replace(",", ";").replace("0.", "0,"),
    "plain": "op\tnbytes\tdevices\tDevices per node\tseconds\nall_reduce\t1024\t4\t2\t25e-6\n"
    "all_reduce\t8e6\t4\t2\t0.0002",
}


@pytest.mark.parametrize("table", TABLES)
def test_tables_are_read_in_their_own_units(read, table):
    assert read(TABLES[table]) == EXPECTED


def test_rows_of_size_0_are_skipped_with_a_word(read):
    for text in (LOG, TABLES["plain"] + "\nall_reduce\t0\t4\t2\t0"):
        with pytest.warns(UserWarning, match="size 0"):
            assert read(text) == EXPECTED


def test_columns_can_be_given_other_names(read):
    text = TABLES["plain"].replace("nbytes", "payload").replace("Devices per node", "local")
    with pytest.raises(InputError, match="columns="):
        read(text)
    with pytest.raises(InputError, match=r"has 5 columns, and .* names 2"):
        read(text, columns="nbytes,seconds")
    assert read(text, columns=["op", "nbytes", "devices", "devices_per_node", "seconds"]) == EXPECTED


@pytest.mark.parametrize(
    ("op", "vidur", "nccl", "oneccl"),
    [
        ("all_reduce", 100, 200, 200),
        ("all_gather", 400, 200, 800),
        ("reduce_scatter", 400, 200, 200),
        ("all_to_all", 100, 200, 800),
        ("broadcast", 100, 200, 200),
    ],
)
def test_each_source_s_size_becomes_the_full_buffer(read, op, vidur, nccl, oneccl):
    (found,) = read(f"time_stats.{op}.median,num_workers,size,collective,devices_per_node\n1,4,100,{op},4")
    assert found.nbytes == vidur
    found = read(AICONFIGURATOR + f"A,NCCL,{op},4,100,1,half\nB,oneCCL,{op},4,100,1,half")
    assert [one.nbytes for one in found] == [nccl, oneccl]


def test_a_table_of_aiconfigurator_s_slurm_scripts_gives_only_its_all_reduce(read):
    text = "nccl_dtype,num_gpus,message_size,kernel_source,op_name,latency\n"
    text += "half,16,128,NCCL,all_reduce,1\nhalf,16,8,NCCL,all_gather,1\n"
    with pytest.raises(InputError, match=r"one device's share.*op='all_reduce'"):
        read(text, devices_per_node=4)
    assert read(text, devices_per_node=4, op="all_reduce") == [
        cost.Measurement("all_reduce", 256, 16, 4, 1e-3)
    ]


def test_a_sum_that_was_timed_in_floats_and_integers_follows_the_floats(read):
    found = read(AICONFIGURATOR + "A,NCCL,all_reduce,4,100,1,half\nA,NCCL,all_reduce,4,200,3,int8")
    assert cost.fit_profile(found).curves[0].seconds == (1e-3,)
    assert cost.fit_profile(found[1:]).curves[0].seconds == (3e-3,)


def test_a_table_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, VIDUR.encode())
    os.close(writing)
    assert cost.read_measurements(f"/dev/fd/{reading}") == EXPECTED
    os.close(reading)


def test_aiconfigurator_counts_elements_and_keeps_devices_apart(tmp_path):
    columns = {
        "device": ["H100", "H100", "L40S"],
        "op_name": ["alltoall"] * 3,
        "nccl_dtype": ["half", "int8", "bfloat16"],
        "num_gpus": [8] * 3,
        "message_size": [512, 1024, 1024],
        "latency": [0.25, 0.75, 4.0],
    }
    pq.write_table(pa.table(columns), tmp_path / "table")
    found = cost.read_measurements(tmp_path / "table")
    assert found == [
        cost.Measurement("all_to_all", n, 8, 8, s) for n, s in [(1024, 25e-5), (1024, 75e-5), (2048, 4e-3)]
    ]
    assert cost.fit_profile(found[:2]).curves[0].seconds == (5e-4,)
    with pytest.raises(InputError, match=r"H100.*L40S"):
        cost.fit_profile(found)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "empty"),
        ("a,b\n1,2\n", {}, "lacks the columns.*1 'a', 2 'b'"),
        (VIDUR.splitlines()[0], {}, "no collective"),
        (VIDUR.replace("0.2,", ","), {}, "line 3 has no value"),
        (VIDUR.replace("0.2,", "-0.2,"), {}, "line 3, seconds is -"),
        (VIDUR.replace("1024", "10.5"), {}, "line 2, nbytes is 10.5"),
        (VIDUR.replace("1024,all_reduce", "1024,all_redcue"), {}, "line 2 has 'all_redcue'"),
        (VIDUR.replace("rank", "Size"), {}, "size stands twice"),
        (VIDUR, {"devices": 8}, r"devices=8; choose from all_reduce on 4 \(2 per node\)"),
        (VIDUR, {"op": "gather"}, "not a collective"),
        ("op_name,num_gpus,message_size,latency\nalltoall,2,8,1", {}, "add nccl_dtype"),
        (
            "op_name,num_gpus,message_size,latency,nccl_dtype\nalltoall,2,8,1,int4",
            {},
            "'int4' has no known size",
        ),
        ("nbytes,seconds\n8,1", {"op": "reduce"}, "give devices="),
        (RANKS + HEADER + ROWS, {}, "op="),
        (LOG.replace(RANKS, ""), {}, "devices="),
        (LOG.replace(RANKS, "").replace("nGpus 1", "nGpus 2"), {}, "devices="),
        (LOG, {"op": "broadcast"}, "choose from all_reduce"),
        (HEADER + ROWS + HEADER + ROWS.replace("sum", "none"), {"op": "all_reduce"}, "different operations"),
        (HEADER + ROWS + HEADER + ROWS.replace(" 2000000", "500000"), {"op": "reduce"}, "different oper"),
        (LOG + START + RANKS + ROWS, {}, "line 21 has no `size count"),
        (START + RANKS + HEADER, {}, "no timed row"),
        (ROWS, {}, "header"),
        (LOG.replace(" time", " cputime"), {}, "line 8 has cputime"),
        (RANKS + HEADER + ROWS, {"op": "all_gather"}, "not those of all_gather on 4"),
        (LOG[: LOG.index("40.00")], {}, "line 12 with no readable time"),
        (LOG.replace("25.00", "25,00"), {}, "line 11 with no readable time"),
        (LOG.replace("0.06      0", "0.06     17"), {}, "wrong values"),
        (LOG.replace(END, "# Out of bounds values : 2 FAILED\n"), {}, "wrong values"),
        ("built reduce_perf\nbuilt all_reduce_perf\n" + RANKS + HEADER + ROWS, {}, "op="),
        (nccl_json().replace('"time"', '"cpu_time"'), {}, "cputime"),
        (nccl_json().replace('"nwrong": 0.0', '"nwrong": 3.0'), {}, "wrong values"),
        (nccl_json()[:-9], {}, "not one whole JSON"),
        ('{"size": 8}', {}, "not as nccl-tests writes it"),
    ],
)
def test_bad_files_are_refused_with_the_cause(read, text, options, cause):
    with pytest.raises(InputError, match=cause):
        read(text, **options)


@pytest.mark.parametrize(
    ("name", "op", "count", "last_seconds"),
    [
        ("allgather", "all_gather", 29, 33646e-6),
        ("reduce", "reduce", 32, 37613e-6),
        ("alltoall", "all_to_all", 29, None),
        ("broadcast", "broadcast", 32, None),
    ],
)
def test_real_logs(name, op, count, last_seconds):
    if "JAXFRONT_TEST_DATA" not in os.environ:
        pytest.skip("JAXFRONT_TEST_DATA is unset, so there are no real logs")
    folder = pathlib.Path(os.environ["JAXFRONT_TEST_DATA"], "collectives", "nccl-tests")
    found = cost.read_measurements(folder / f"nccl_{name}.log", op=op)
    assert (len(found), found[-1].nbytes, found[-1].devices, found[-1].devices_per_node) == (
        count,
        2**33,
        8,
        8,
    )
    assert last_seconds is None or found[-1].seconds == pytest.approx(last_seconds)
