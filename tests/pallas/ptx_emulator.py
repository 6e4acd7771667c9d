"""Runs the PTX of an integer kernel on NumPy arrays, thread by thread, and checks its use of memory.

It sees what Pallas's interpreter cannot: the width of each offset, each lane's share of an array, and
races inside a warpgroup. A block is 128 threads, which must all branch the same way.
"""

import collections
import functools
import operator
import re
from typing import NamedTuple

import numpy as np

THREAD = np.arange(128)
EVERY_THREAD = THREAD >= 0
# Array i starts at (i + 1) << 44, and shared memory at 0.
ARRAY_SHIFT = 44

NARROW = {
    f"{sign}{8 * size}": np.dtype(f"{code}{size}") for sign, code in ("si", "uu", "bu") for size in (1, 2, 4)
}

ARITHMETIC = {
    "mov": lambda a: a,
    "pack": lambda low, high: low & 2**32 - 1 | high << 32,
    "cvt": lambda a: a,
    "cvta": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: np.sign(a) * np.sign(b) * (abs(a) // abs(b)),
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "bfe": lambda a, start, length: a >> start & (1 << length) - 1,
    "clz": lambda a: 32 - np.frexp(a)[1].astype(np.int64),
    "selp": lambda a, b, chosen: np.where(chosen, a, b),
}


class KernelError(Exception):
    pass


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]


class Access(NamedTuple):
    address: int
    is_write: bool
    block: int
    thread: int
    block_barriers: int
    warp_barriers: int

    def is_ordered_with(self, other):
        return self.block == other.block and (
            self.thread == other.thread
            or self.block_barriers != other.block_barriers
            or (self.thread // 32 == other.thread // 32 and self.warp_barriers != other.warp_barriers)
        )


def parse(ptx):
    """The kernel's instructions, and where each label points."""
    body = ptx[ptx.index("{", ptx.index(".entry")) + 1 : ptx.rindex("ret;") + 4]
    program, labels = [], {}
    for statement in re.findall(
        r"\$\w+:|[@a-z][^;]*;", re.sub(r"//.*|^[\s{]*\.[^;\n]*;?", "", body, flags=re.M)
    ):
        if statement.endswith(":"):
            labels[statement[:-1]] = len(program)
            continue
        guard, opcode, operands = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)(.*);", statement, re.S).groups()
        name, *modifiers = opcode.split(".")
        if name == "mov" and "{" in operands:
            name = "unpack" if operands.lstrip().startswith("{") else "pack"
        program.append(Instruction(guard, name, modifiers, re.findall(r"[^\s,{}\[\]|]+", operands)))
    return program, labels


def _as(kind, values):
    """The int64 values of bits read as a PTX type."""
    if kind == "pred":
        return values & 1
    if kind in NARROW:
        return values.astype(NARROW[kind]).astype(np.int64)
    return values


@functools.cache
def _constant(operand):
    if parameter := re.search(r"_param_(\d+)$", operand):
        return np.full_like(THREAD, int(parameter[1]) + 1 << ARRAY_SHIFT)
    return np.full_like(THREAD, 0 if "shmem" in operand else int(operand, 0))


class Block:
    def __init__(self, number, arrays, log):
        self.number, self.log = number, log
        self.memory = [np.zeros(1024, np.uint32), *(array.reshape(-1).view(np.uint32) for array in arrays)]
        self.registers = {"%tid.x": THREAD, "%ctaid.x": np.full_like(THREAD, number)}
        self.block_barriers = self.warp_barriers = 0

    def value(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        if operand.startswith("!"):
            return 1 - self.value(operand[1:])
        if "+" in operand:
            return sum(map(self.value, operand.split("+")))
        return _constant(operand)

    def assign(self, register, values, active):
        if active is not EVERY_THREAD:
            values = np.where(active, values, self.registers.get(register, -1))
        self.registers[register] = values

    def access(self, name, modifiers, operands, active):
        address, *words = operands if name == "st" else [operands[-1], *operands[:-1]]
        addresses = self.value(address)[active]
        number = int(addresses[0] >> ARRAY_SHIFT)
        offsets = addresses - (number << ARRAY_SHIFT)
        size = self.memory[number].nbytes if 0 <= number < len(self.memory) else 0
        if modifiers[-1][1:] != "32" or (offsets % (4 * len(words))).any():
            raise KernelError(f"{name} is not of aligned 32-bit words")
        if offsets.min() < 0 or offsets.max() + 4 * len(words) > size:
            raise KernelError(f"{name} is out of bounds")
        for step, word in enumerate(words):
            if name == "st":
                self.memory[number][offsets // 4 + step] = self.value(word)[active]
            else:
                loaded = np.zeros_like(THREAD)
                loaded[active] = self.memory[number][offsets // 4 + step]
                self.assign(word, loaded, active)
            if "global" in modifiers:
                when = self.block_barriers, self.warp_barriers
                fields = addresses + 4 * step, name == "st", self.number, THREAD[active], *when
                self.log.append(np.column_stack(np.broadcast_arrays(*fields)))

    def compute(self, name, modifiers, operands):
        kind = modifiers[-1]
        if name == "shfl":
            source, lane = map(self.value, operands[:2])
            return source[{"bfly": THREAD ^ lane, "idx": THREAD & ~31 | lane}[modifiers[1]]]
        values = [_as(kind, self.value(operand)) for operand in operands]
        if name == "setp":
            outcome = getattr(operator, modifiers[0])(*values[:2]).astype(np.int64)
            return ARITHMETIC[modifiers[1]](outcome, values[2]) if len(values) > 2 else outcome
        if "wide" in modifiers:
            return values[0] * values[1] + sum(map(self.value, operands[2:]))
        if "hi" in modifiers:
            a, b = (value.view(np.uint64 if kind == "u64" else np.int64).astype(object) for value in values)
            return ((a * b >> int(kind[1:])) % 2**64).astype(np.uint64).view(np.int64)
        return _as(modifiers[-2] if name == "cvt" else kind, ARITHMETIC[name](*values))

    def run(self, program, labels):
        counter = 0
        while True:
            guard, name, modifiers, operands = program[counter]
            counter += 1
            active = self.value(guard) != 0 if guard else EVERY_THREAD
            if guard and not active.any():
                continue
            if guard and name in ("bra", "ret", "bar", "shfl") and not active.all():
                raise KernelError(f"threads diverge at {name}")
            if name == "ret":
                return
            if name == "bra":
                counter = labels[operands[0]]
            elif name == "bar":
                self.warp_barriers += 1
                self.block_barriers += "warp" not in modifiers
            elif name == "elect":
                self.assign(operands[1], THREAD % 32 == 0, active)
            elif name == "unpack":
                for shift, half in zip((0, 32), operands[:2], strict=True):
                    self.assign(half, self.value(operands[2]) >> shift, active)
            elif name == "ld" and modifiers[0].startswith("param"):
                self.assign(operands[0], self.value(operands[1]), active)
            elif name in ("ld", "st"):
                self.access(name, modifiers, operands, active)
            elif name != "fence":
                self.assign(operands[0], self.compute(name, modifiers, operands[1:]), active)


def _check_for_races(log):
    by_address = collections.defaultdict(list)
    written = log[log[:, 1] != 0, 0]
    for access in map(Access._make, log[np.isin(log[:, 0], written)].tolist()):
        by_address[access.address].append(access)
    for accesses in by_address.values():
        for write in (access for access in accesses if access.is_write):
            if rival := next((other for other in accesses if not write.is_ordered_with(other)), None):
                raise KernelError(f"race between {write} and {rival}")


def run(ptx, blocks, arrays):
    """Runs a kernel on contiguous `arrays`, in place. Returns how many 32-byte sectors of each it touched."""
    program, labels = parse(ptx)
    log = []
    for number in range(blocks):
        Block(number, arrays, log).run(program, labels)
    log = np.concatenate(log)
    _check_for_races(log)
    sectors = np.unique(log[:, 0] >> 5)
    return np.bincount(sectors >> ARRAY_SHIFT - 5, minlength=len(arrays) + 1)[1:]
