import pytest

from jaxfront import InputError, cost

# A gigabyte takes 10 ms inside a node and 200 ms between nodes.
NETWORK = cost.Network(cost.Link(100e9, 1e-6), cost.Link(5e9, 10e-6))


@pytest.mark.parametrize(
    ("op", "devices", "per_node", "algorithm", "microseconds", "milliseconds"),
    [
        ("all_reduce", 8, None, "ring", 14, 17.5),
        ("all_reduce", 8, None, "tree", 6, 20),
        ("all_reduce", 32, 8, "ring", 2 * (28 + 30), 2 * 25 * 31 / 32),
        ("all_reduce", 32, 8, "tree", 2 * (3 + 20), 50),
        ("all_gather", 4, 1, None, 30, 150),
        ("reduce_scatter", 64, 32, None, 62 + 10, 10 * 63 / 64),
        ("all_to_all", 4, 4, None, 1, 7.5),
        ("all_to_all", 16, 4, None, 10, 150),
        ("broadcast", 5, 8, "tree", 3, 10),
        ("reduce", 4, 2, "ring", 12, 100),
        ("send_recv", 2, 2, None, 1, 10),
        ("send_recv", 2, 1, None, 10, 200),
        ("all_reduce", 1, 1, None, 0, 0),
    ],
)
def test_latency_and_time_for_a_gigabyte(op, devices, per_node, algorithm, microseconds, milliseconds):
    answer = NETWORK.predict(op, [0, 1e9], devices=devices, devices_per_node=per_node, algorithm=algorithm)
    assert answer.seconds == pytest.approx([microseconds / 1e6, microseconds / 1e6 + milliseconds / 1e3])
    assert (list(answer.source), answer.low) == (["analytical"] * 2, None)


def test_the_default_is_the_tree_for_small_payloads_and_the_ring_for_large():
    assert NETWORK.predict("all_reduce", [0, 1e9], devices=8).seconds == pytest.approx([6e-6, 17.514e-3])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cost.Link(0, 1e-6), "bandwidth"),
        (lambda: cost.Link(1e9, float("nan")), "latency"),
        (lambda: cost.Network(1e9), "intra_node"),
        (
            lambda: cost.Network(cost.Link(1, 0)).predict("reduce", 1, devices=4, devices_per_node=2),
            "inter_node",
        ),
        (lambda: NETWORK.predict("all_gather", 1, devices=4, algorithm="tree"), "give ring"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
