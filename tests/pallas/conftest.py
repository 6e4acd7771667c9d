import re
from pathlib import Path

import jax
import pytest

_FOLDER = Path(__file__).parent
_COLUMNS = "{:<44} {:<5} {:<28} {:>9} {:>7} {:>9} {:>6} {:>5} {:>4} {:>13}"

if jax.__version_info__ < (0, 11, 2):
    collect_ignore_glob = ["test_*.py", "*/test_*.py"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(_FOLDER):
            item.add_marker("kernels")


@pytest.fixture(scope="session")
def compiler():
    from tests.pallas import compiler, machine_code

    if machine_code.tools() is None:
        pytest.fail("ptxas and nvdisasm are not installed here. Run `make test-kernels`.", pytrace=False)
    processes = compiler.Compiler()
    yield processes
    processes.close()


@pytest.fixture
def compile_for(compiler, request):
    """Compiles `function(*arguments)` for `count` GPUs, and lists its kernels under `name` after the tests.

    Only the arguments' shapes and types matter. Those numbered in `split` are sharded along their first
    axis, and the others replicated. `options` are XLA's, and overrule the commands' flags.
    """

    def compile_for(gpu, function, *arguments, donate_argnums=(), count=1, split=(), name=None, **options):
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
        program = compiler.compile(gpu, function, shapes, donate_argnums, count, split, options)
        for kernel in program.kernels:
            may_have_any = re.search(r"mma\.|bulk\.tensor", kernel.ptx)  # Else it need not be disassembled.
            row = _COLUMNS.format(
                (name or request.node.originalname.removeprefix("test_"))[:44],
                gpu,
                kernel.name[:28],
                kernel.registers,
                kernel.spilled_nbytes,
                f"{kernel.shared_nbytes:,}",
                *(kernel.count(opcode) if may_have_any else 0 for opcode in ("HGMMA", "HMMA", "UTMALDG")),
                f"{program.temporary_nbytes:,}",
            )
            request.node.user_properties.append(("kernel", row))
        return program

    return compile_for


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    rows = [
        row for report in reports for key, row in getattr(report, "user_properties", ()) if key == "kernel"
    ]
    if rows:
        terminalreporter.section(f"kernels compiled by jax {jax.__version__}; sizes in bytes")
        titles = "program GPU kernel registers spilled shared HGMMA HMMA TMA temporaries"
        for row in [_COLUMNS.format(*titles.split()), *sorted(set(rows))]:
            terminalreporter.write_line(row)
