"""The reading of HLO, on text that covers what one JAX version does not write."""

import numpy as np
import pytest

from jaxfront.cost._plan.hlo._collectives import Layout, replica_groups
from jaxfront.cost._plan.hlo._parse import read_module
from jaxfront.cost._plan.hlo._work import device_work

N = 1024
VECTOR = f"bf16[{N}]{{0}}"


def work_of(entry, *others, header="", mesh=None, devices_per_node=8):
    def computation(name, lines):
        *lines, root = (line.strip().replace("V", VECTOR) for line in lines.strip().splitlines())
        return "\n".join([f"{name} () -> () {{", *(f"  {line}" for line in lines), f"  ROOT {root}", "}"])

    parts = [computation(f"%{name}", lines) for name, lines in others]
    text = "\n\n".join([f"HloModule test{header}", *parts, computation("ENTRY %main", entry)])
    return device_work(read_module(text), Layout(mesh or {"x": 8}, devices_per_node), lambda work: 0)


def moved(work):
    return [(one.op, one.nbytes, one.devices, count) for (one, _), count in work.transfers.items()]


def traffic(work):
    return sum(kernel.nbytes * count for kernel, count in work.kernels.items())


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{}", [range(8)]),
        ("{{0,2,4,6},{1,3,5,7}}", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("[2,4]<=[8]", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("[2,4]<=[4,2]T(1,0)", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("mesh['d'=4,'m'=2] {'d'}", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("mesh['a'=2,'b'=1,'c'=2,'d'=2] {'d','b','a'}", [[0, 4, 1, 5], [2, 6, 3, 7]]),
        ("mesh['x'=8] {'x':(2)2}", [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("mesh['a'=2,'b'=4], device_ids=(7,6,5,4,0,1,2,3) {'b'}", [[7, 6, 5, 4], [0, 1, 2, 3]]),
    ],
)
def test_every_syntax_of_groups(text, groups):
    np.testing.assert_array_equal(replica_groups(text, 8), groups)
    work, _ = work_of(f"%x = V parameter(0)\n%y = V all-reduce(%x), replica_groups={text}, to_apply=%add")
    assert moved(work) == [("all_reduce", 2 * N, len(groups[0]), 1)]


def test_tuples_add_up_and_groups_of_one_are_free():
    work, _ = work_of("""
        %x = V parameter(0)
        %y = s4[6]{0:E(4)} parameter(1)
        %a = (V, s4[6]{0}) all-reduce(%x, /*index=1*/%y), replica_groups=[4,2]<=[8]
        %b = (bf16[2048]{0}, s4[12]{0}) all-gather(%a#0, %a#1), replica_groups=[4,2]<=[8]
        %c = (V, V) all-to-all(%x, %x), replica_groups=[4,2]<=[8]
        %d = V all-reduce(%x), replica_groups=[8,1]<=[8], metadata={op_name="a, replica_groups={}"}
        %e = V collective-permute(%d), source_target_pairs={{0,0},{1,1}}
        %f = V collective-broadcast(%e), replica_groups={{0,1,2,3},{4,5,6,7}}
        %r = (V, V, V) tuple(%b#0, %c#1, %f)
    """)
    assert moved(work) == [
        ("all_reduce", 2 * N + 3, 2, 1),
        ("all_gather", 4 * N + 6, 2, 1),
        ("all_to_all", 4 * N, 2, 1),
        ("broadcast", 2 * N, 4, 1),
    ]


def test_the_group_that_spans_most_nodes_decides():
    entry = "%x = V parameter(0)\n%y = V all-reduce(%x), replica_groups=[4,6]<=[24]"
    ((transfer, _),) = work_of(entry, mesh={"a": 4, "b": 6})[0].transfers
    assert (transfer.devices, transfer.devices_per_node, transfer.axes) == (6, 3, ("b",))


def loop(start, limit, step, test="compare(%s#0, %s#1), direction=LT", update="add(%s#0, %step)"):
    state = "%s = (s32[], s32[], V) parameter(0)"
    body = f"""
        {state}
        %step = s32[] constant({step})
        %next = s32[] {update}
        %sum = V all-reduce(%s#2), replica_groups={{}}
        %r = (s32[], s32[], V) tuple(%next, %s#1, %sum)
    """
    entry = f"""
        %x = V parameter(0)
        %start = s32[] constant({start})
        %limit = s32[] {limit}
        %state = (s32[], s32[], V) tuple(%start, %limit, %x)
        %loop = (s32[], s32[], V) while(%state), condition=%test, body=%body
        %r = V get-tuple-element(%loop), index=2
    """
    return work_of(entry, ("test", f"{state}\n%r = pred[] {test}"), ("body", body))[0]


@pytest.mark.parametrize(
    ("arguments", "trips"),
    [
        ((1, "constant(11)", 3), len(range(1, 11, 3))),
        ((0, "constant(9)", 3, "compare(%s#0, %s#1), direction=LE"), 4),
        ((0, "constant(9)", 1, "compare(%s#1, %s#0), direction=GT", "add(%step, %s#0)"), 9),
        ((5, "constant(0)", 1, "compare(%s#0, %s#1), direction=GE", "subtract(%s#0, %step)"), 6),
        ((5, "constant(-1)", -2, "compare(%s#0, %s#1), direction=GT"), 3),
        ((0, "partition-id()", 1), 7),
        ((5, "constant(5)", 1), 0),
        ((0, "parameter(1)", 1), None),
        ((0, "constant(9)", -1), None),
        ((1, "constant(9)", 2, "compare(%s#0, %s#1), direction=LT", "multiply(%s#0, %step)"), None),
    ],
)
def test_trip_counts(arguments, trips):
    work = loop(*arguments)
    expected = {None: [(False, 1)], 0: []}.get(trips, [(True, trips)])
    assert [(known, count) for (_, known), count in work.transfers.items()] == expected
    assert work.is_partial == bool(work.caveats) == (trips is None)


@pytest.mark.parametrize(
    ("offsets", "result", "op"),
    [
        ("0, 512, 0, 512, 0, 512, 0, 512", "%part", "reduce_scatter"),
        ("0, 0, 512, 512, 0, 0, 512, 512", "%part", "all_reduce"),
        ("0, 512, 0, 512, 0, 512, 0, 512", "%part, %sum", "all_reduce"),
    ],
)
def test_a_sum_is_scattered_only_if_each_member_keeps_its_own_part(offsets, result, op):
    work, _ = work_of(f"""
        %x = V parameter(0)
        %sum = V all-reduce(%x), replica_groups=[4,2]<=[8]
        %wide = f32[1024]{{0}} convert(%sum)
        %table = s32[8]{{0}} constant({{{offsets}}})
        %id = u32[] partition-id()
        %row = s32[1]{{0}} dynamic-slice(%table, %id), dynamic_slice_sizes={{1}}
        %offset = s32[] reshape(%row)
        %part = f32[512]{{0}} dynamic-slice(%wide, %offset), dynamic_slice_sizes={{512}}
        %r = (f32[512]{{0}}) tuple({result})
    """)
    assert moved(work) == [(op, 2 * N, 2, 1)]


CHAIN = """
    %x = V parameter(0)
    %wide = f32[1024]{0} convert(%x)
    %e = f32[1024]{0} exponential(%wide)
    %sum = f32[1024]{0} add(%e, %wide)
    %r = V convert(%sum)
"""


@pytest.mark.parametrize(
    ("header", "copies"),
    [("", 2), (", buffer_donor={ (0, {}) }", 1), (", input_output_alias={ {}: (0, {}, may-alias) }", 1)],
)
def test_a_fused_chain_reads_and_writes_once_and_may_take_over_a_donor(header, copies):
    work, footprint = work_of(CHAIN, header=header)
    assert traffic(work) == 2 * 2 * N
    assert footprint == (2 * N, 2 * N, copies * 2 * N)


def test_a_product_s_operands_reach_memory_and_die_after_their_last_use():
    matrix = "bf16[64,64]{1,0}"
    product = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    work, footprint = work_of(f"""
        %x = {matrix} parameter(0)
        %t = {matrix} transpose(%x), dimensions={{1,0}}
        %a = {matrix} dot(%x, %t), {product}
        %b = {matrix} tanh(%a)
        %c = {matrix} dot(%b, %x), {product}
        %d = {matrix} dot(%c, %x), {product}
    """)
    size = 2 * 64 * 64
    assert traffic(work) == (2 + 2 + 3 + 3) * size
    assert footprint.peak_nbytes == 3 * size
    assert sum(kernel.flops * count for kernel, count in work.kernels.items()) == 3 * 2 * 64**3


def test_a_loop_fills_its_stack_in_place_and_touches_one_row_a_trip():
    state, stack = "(s32[], V, bf16[10,1024]{1,0})", "bf16[10,1024]{1,0}"
    test = f"%s = {state} parameter(0)\n%n = s32[] constant(10)\n%r = pred[] compare(%s#0, %n), direction=LT"
    body = f"""
        %s = {state} parameter(0)
        %one = s32[] constant(1)
        %next = s32[] add(%s#0, %one)
        %row = V sine(%s#1)
        %filled = {stack} dynamic-update-slice(%s#2, %row, %s#0, %one)
        %r = {state} tuple(%next, %s#1, %filled)
    """
    entry = f"""
        %x = V parameter(0)
        %zero = s32[] constant(0)
        %empty = {stack} broadcast(%zero), dimensions={{}}
        %state = {state} tuple(%zero, %x, %empty)
        %loop = {state} while(%state), condition=%test, body=%body
        %r = {stack} get-tuple-element(%loop), index=2
    """
    work, footprint = work_of(entry, ("test", test), ("body", body))
    assert traffic(work) == pytest.approx((10 + 10 * 2) * 2 * N, rel=0.01)
    assert footprint.peak_nbytes == pytest.approx(11 * 2 * N, abs=32)


@pytest.mark.parametrize(("results", "vectors"), [("%early, %late", 11), ("%late, %early", 12)])
def test_the_first_result_of_its_size_takes_a_donated_buffer(results, vectors):
    entry = f"""
        %x = V parameter(0)
        %early = V custom-call(%x)
        %large = bf16[10,1024]{{1,0}} custom-call(%early)
        %small = f32[] custom-call(%large)
        %late = V custom-call(%small)
        %r = (V, V) tuple({results})
    """
    _, footprint = work_of(entry, header=", buffer_donor={ (0, {}) }")
    assert footprint.peak_nbytes == vectors * 2 * N + 4
