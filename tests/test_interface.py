import pytest

from tests import interface


def test_the_public_interface_is_the_pinned_one():
    broken, added = interface.compare(interface.read_pinned(), interface.describe())
    if broken:
        pytest.fail(interface.break_message(broken, added), pytrace=False)
    if added:
        advice = "ADDITION: nothing breaks. If these are to stay for good, run `python -m tests.interface`."
        pytest.fail("\n+ ".join([advice, *added]), pytrace=False)


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("f()", "f(*, a=1)", False),
        ("f(a, *, b=1)", "f(a, *, c=2, b=1)", False),
        ("f(a, *, b=1)", "f(a, b=1, c=())", False),
        ("f(a, /, b)", "f(a, b=None, **options)", False),
        ("f()[].g(a)", "f()[].g(a, b=1)", False),
        ("f(a)", "g(a)", True),
        ("f(a)", "f(b)", True),
        ("f(a, b)", "f(b, a)", True),
        ("f(a)", "f(a, *, b)", True),
        ("f(a)", "f(a, /)", True),
        ("f(a, b=1)", "f(a, *, b=1)", True),
        ("f(a, b=1)", "f(a, c=0, b=1)", True),
        ("f(a=1)", "f(a=2)", True),
        ("f(a=None)", "f(a)", True),
        ("f(a, **options)", "f(a)", True),
        ("f(a, *rows)", "f(a, b=1, *rows)", True),
        ("f().rate", "f().rate()", True),
        ("f() unpacks to a, b", "f() unpacks to a, b, c", True),
        ("jaxfront x --k: int = 1", "jaxfront x --k: int = 2", True),
        ("jaxfront x --k: str = None", "jaxfront x --k: int = None", True),
    ],
)
def test_an_addition_is_told_from_a_break(old, new, breaks):
    assert interface.compare(["kept", old], ["kept", new]) == ([old] if breaks else [], [new])
