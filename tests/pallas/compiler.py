"""Compiles a function for an NVIDIA GPU that is not there, under the XLA flags that the commands set.

Mosaic keeps the first architecture that it sees, so each GPU has a process of its own, which `Compiler`
starts once and sends functions to.
"""

import atexit
import contextlib
import gc
import multiprocessing
import os
import re
import tempfile
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import cloudpickle
import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfront.cli._xla_flags import ask_for_repeatable_gpu_ops
from tests.pallas import machine_code


class Gpu(NamedTuple):
    kind: str
    capability: tuple[int, int]
    block_shared_nbytes: int
    multiprocessors: int
    resident_threads: int
    gigabytes: int


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 163 * 1024, 108, 2048, 80),
    "l4": Gpu("NVIDIA L4", (8, 9), 99 * 1024, 58, 1536, 24),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 227 * 1024, 132, 2048, 80),
    "b200": Gpu("NVIDIA B200", (10, 0), 227 * 1024, 148, 2048, 180),
}

# Under the commands' flags, jax 0.11 gives a fused product no Triton kernel and asks cuBLAS for one, which
# needs a device. A product that was never fused goes to cuBLAS without asking.
_WITHOUT_A_DEVICE = {"xla_gpu_enable_triton_gemm": False} if jax.__version_info__ < (0, 12) else {}
# Nothing reads the machine code of XLA's own kernels. Their PTX is the same under these.
_CHEAPLY = {"xla_gpu_disable_gpuasm_optimizations": True, "xla_gpu_force_compilation_parallelism": 1}


class Compiler:
    def __init__(self):
        self._processes = {}

    def compile(self, gpu, function, arguments, donate_argnums, count, split, options):
        if gpu not in self._processes:
            context = multiprocessing.get_context("spawn")
            self._processes[gpu] = ProcessPoolExecutor(1, context, initializer=_prepare_as_a_command)
        request = cloudpickle.dumps((function, arguments, donate_argnums, count, split, options))
        return self._processes[gpu].submit(_serve, gpu, request).result()

    def close(self):
        for process in self._processes.values():
            process.shutdown()


def _prepare_as_a_command():
    os.environ.pop("XLA_FLAGS", None)
    ask_for_repeatable_gpu_ops()
    _prepare()


def _prepare():
    gc.set_threshold(1_000_000)  # Tracing makes many objects, and little garbage.
    atexit.register(gc.freeze)
    os.environ["PATH"] = f"{machine_code.tools()}{os.pathsep}{os.environ['PATH']}"
    # MOSAIC_GPU_DUMP_TO would write files instead, but also the module after each pass, which is slow.
    os.environ.pop("MOSAIC_GPU_DUMP_TO", None)
    os.environ["MOSAIC_GPU_DUMP_PTX"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)


def _mesh(gpu, count):
    """Described in XLA's GpuTargetConfigProto. The rates only steer its choice of fusions."""
    major, minor = gpu.capability
    limits = {
        "core_count": gpu.multiprocessors,
        "fpus_per_core": 128,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": gpu.resident_threads,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": gpu.block_shared_nbytes,
        "shared_memory_per_core": gpu.block_shared_nbytes + 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "device_memory_size": gpu.gigabytes * 10**9,
        "l2_cache_size": 40 * 2**20,
        "memory_bandwidth": 2 * 10**12,
        "clock_rate_ghz": 1.5,
    }
    fields = " ".join(f"{name}: {value}" for name, value in limits.items())
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.kind}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{ {fields} cuda_compute_capability {{ major: {major} minor: {minor} {features} }} }}
    """
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return Mesh(np.array(topology.devices), ("devices",))


@contextlib.contextmanager
def _architecture(capability):
    """Without a device Mosaic assumes Hopper, and it has no public way to name another."""
    from jax.experimental.mosaic.gpu import core, utils

    with contextlib.ExitStack() as patches:
        for module in (core, utils):
            if hasattr(module, "_infer_arch"):
                patches.enter_context(mock.patch.object(module, "_infer_arch", return_value=capability))
        yield


@contextlib.contextmanager
def _watching_kernels():
    """Yields the shared memory that kernels of each name ask for at launch, which their PTX does not say.

    It also makes each kernel unlike any earlier one, since Mosaic prints no PTX for one that it has cached.
    """
    from jax.experimental.mosaic.gpu import core
    from jaxlib.mlir import ir

    serialize, shared_nbytes, mark = core._run_serde_pass, {}, uuid.uuid4().hex

    def watch(module, *args, **kwargs):
        text = str(module)
        if launch := re.search(r"dynamic_shared_memory_size (%[\w.$-]+)", text):
            name = re.search(r"func\.func @(\w+_mosaic_gpu)\(", text)[1] + "_kernel"
            nbytes = int(re.search(rf"{re.escape(launch[1])} = arith\.constant (\d+)", text)[1])
            shared_nbytes[name] = max(nbytes, shared_nbytes.get(name, 0))
        module.operation.attributes["jaxfront.mark"] = ir.StringAttr.get(mark, module.context)
        return serialize(module, *args, **kwargs)

    jax.clear_caches()
    with mock.patch.object(core, "_run_serde_pass", watch):
        yield shared_nbytes


@contextlib.contextmanager
def _output_to(path):
    with open(path, "wb") as file:
        saved = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved, 1)
            os.close(saved)


def _compile(name, request):
    function, arguments, donate_argnums, count, split, options = cloudpickle.loads(request)
    gpu = GPUS[name]
    mesh = _mesh(gpu, count)

    def placed(argument, spec):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), argument)

    arguments = [
        placed(argument, PartitionSpec("devices") if number in split else PartitionSpec())
        for number, argument in enumerate(arguments)
    ]
    with tempfile.TemporaryDirectory() as folder:
        printed = Path(folder, "mosaic.txt")
        with (
            jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
            _architecture(gpu.capability),
            _watching_kernels() as shared_nbytes,
        ):
            lowered = jax.jit(function, donate_argnums=donate_argnums).lower(*arguments)
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"}
        with _output_to(printed):
            compiled = lowered.compile(_WITHOUT_A_DEVICE | _CHEAPLY | dump | options)
        xla_ptx = "\n".join(path.read_text() for path in sorted(Path(folder).glob("*.ptx")))
        kernels = machine_code.assemble(printed.read_text(), gpu.capability, shared_nbytes, Path(folder))
    hlo, memory = compiled.as_text(), compiled.memory_analysis()
    assert kernels or "mosaic_gpu" not in hlo, "Mosaic printed no PTX"
    # Without a device Mosaic allows every GPU as much as Hopper has.
    for kernel in kernels:
        assert kernel.shared_nbytes <= gpu.block_shared_nbytes, (
            f"{kernel.name} needs {kernel.shared_nbytes:,} bytes of shared memory, more than {name} has"
        )
    sizes = memory.temp_size_in_bytes, memory.alias_size_in_bytes, memory.output_size_in_bytes
    return machine_code.Program(name, kernels, xla_ptx, hlo, *sizes)


def _serve(name, request):
    try:
        return _compile(name, request)
    except Exception as error:  # Not all of JAX's errors can be pickled.
        raise RuntimeError(f"{type(error).__name__}: {error}") from error
