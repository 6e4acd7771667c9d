"""What the compiler made of a function, and the checks on it."""

import functools
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

# PTX's atomics and reductions on memory, by the type that ends the instruction's name.
_FLOAT_ATOMIC = re.compile(r"\b(?:atom|red|cp\.reduce\.async)[\w.:]*\.add[\w.:]*\.b?f(?:16|32|64)\w*")
# An instruction's `op_name` ends with the primitive that JAX made it of. Those that XLA adds have none, or
# that of the instruction that they replace.
_SORT_OR_LOOP = re.compile(r" (sort|while)\((.*)")
_WRITTEN_AS = re.compile(r'op_name="(?:[^"]*/)?(?:sort|top_k|while)"')


@dataclass(frozen=True)
class Kernel:
    name: str
    ptx: str
    cubin: bytes
    registers: int
    spilled_nbytes: int
    shared_nbytes: int

    @functools.cached_property
    def sass(self):
        """Only on demand, since disassembling takes longer than assembling."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            return _run("nvdisasm", "--print-code", file.name).stdout

    def count(self, opcode):
        """How many of its machine instructions are `opcode`, such as "HGMMA" or "LDG.E.128"."""
        return len(re.findall(rf"\*/\s+(?:@!?\w+\s+)?{re.escape(opcode)}\b", self.sass))


@dataclass(frozen=True)
class Program:
    """`kernels` are Mosaic's, and `xla_ptx` is the code that XLA made around them."""

    gpu: str
    kernels: tuple[Kernel, ...]
    xla_ptx: str
    hlo: str
    temporary_nbytes: int
    aliased_nbytes: int
    output_nbytes: int

    def assert_no_spills(self):
        assert self.kernels, "the program has no Mosaic kernel"
        for kernel in self.kernels:
            assert not kernel.spilled_nbytes, (
                f"{kernel.name} spills {kernel.spilled_nbytes} bytes on {self.gpu}"
            )

    def assert_tensor_cores(self):
        opcode = "HGMMA" if self.gpu == "h100" else "HMMA"
        assert any(kernel.count(opcode) for kernel in self.kernels), f"no kernel has {opcode} on {self.gpu}"

    def assert_temporaries_below(self, nbytes):
        assert self.temporary_nbytes < nbytes, (
            f"temporaries take {self.temporary_nbytes:,} bytes on {self.gpu}, and the limit is {nbytes:,}"
        )

    def assert_in_place(self, nbytes, *, smallest_nbytes=None):
        """Donated arrays of `nbytes` in all are updated where they lie.

        A copy that is copied back would hide among the temporaries, so those must be smaller than the
        smallest array, by default a sixteenth of the whole.
        """
        assert self.aliased_nbytes >= nbytes, (
            f"the table is copied on {self.gpu}: {self.aliased_nbytes:,} of {nbytes:,} bytes stay in place"
        )
        assert self.temporary_nbytes < (smallest_nbytes or nbytes // 16), (
            f"the table is copied on {self.gpu}: temporaries take {self.temporary_nbytes:,} bytes"
        )

    def assert_no_expanded_scatters(self):
        """Every sort and every loop is one that the function was written with."""
        added = [opcode for opcode, rest in _SORT_OR_LOOP.findall(self.hlo) if not _WRITTEN_AS.search(rest)]
        assert not added, f"a scatter is expanded on {self.gpu}: XLA added {added}"

    def assert_no_float_atomics(self):
        found = _FLOAT_ATOMIC.findall("\n".join([self.xla_ptx, *(kernel.ptx for kernel in self.kernels)]))
        assert not found, f"floating-point atomics on {self.gpu}: {sorted(set(found))}"


def tools():
    """The folder into which pip put ptxas and nvdisasm, or None."""
    found = (path.parent for root in sys.path for path in Path(root).glob("nvidia/*/bin/nvdisasm"))
    return next((folder for folder in found if (folder / "ptxas").exists()), None)


def assemble(printed, capability, launch_shared_nbytes, folder):
    """The kernels among the PTX modules that Mosaic printed one after another."""
    modules = re.split(r"(?m)^(?=\.version )", printed)[1:]
    return tuple(_kernel(ptx, capability, launch_shared_nbytes, folder) for ptx in dict.fromkeys(modules))


def _run(tool, *arguments):
    outcome = subprocess.run([tools() / tool, *arguments], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
    return outcome


def _kernel(ptx, capability, launch_shared_nbytes, folder):
    name, target = re.search(r"\.entry (\w+)", ptx)[1], re.search(r"\.target (\w+)", ptx)[1]
    assert target.rstrip("af") == "sm_{}{}".format(*capability), f"Mosaic compiled for {target}"
    source, binary = folder / "kernel.ptx", folder / "kernel.cubin"
    source.write_text(ptx)
    report = _run("ptxas", "--verbose", f"--gpu-name={target}", f"--output-file={binary}", source).stderr
    return Kernel(
        name=name.removesuffix("_mosaic_gpu_kernel"),
        ptx=ptx,
        cubin=binary.read_bytes(),
        registers=int(re.search(r"Used (\d+) registers", report)[1]),
        spilled_nbytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
        shared_nbytes=launch_shared_nbytes[name] + sum(map(int, re.findall(r"(\d+) bytes smem", report))),
    )
