"""Steps through the machine code of a launch's first hardware thread, which has 16 work-items.

A listing alone cannot say which branches are taken and how often loops turn. The thread reads and
writes this process's memory. It runs alone, so it passes barriers and sees no other's partial sums.
"""

import mmap
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy

from benchmarks.xe.arithmetic import CARRIES, CONDITIONS, lane_function
from benchmarks.xe.assembly import Assembly, Instruction
from benchmarks.xe.compiler import LANES, MachineCode
from benchmarks.xe.registers import Operand, Registers

_LONGEST_RUN = 2_000_000
_MATH_SLOWDOWN = 4
_SHARED_BYTES = 1 << 17
_ACCESS = re.compile(
    r"wr:\d+\+(?P<sent>\d+), rd:(?P<received>\d+); (?P<verb>load|store)\.(?P<memory>ugm|slm)"
    r"\.d(?P<bits>\d+)(?P<widened>u32)?(?:x(?P<count>\d+))?(?P<block>t)?\.a(?P<address>\d+)"
)
_DISPLACEMENT = re.compile(r"\[A([-+]\w+)\]")


@dataclass
class Tally:
    executed: list[str] = field(default_factory=list)  # lines of the listing, in order
    clocks: int = 0  # that the vector engine spends on them
    loaded: Counter[int] = field(default_factory=Counter)  # bytes, by the width of a lane's access
    stored: Counter[int] = field(default_factory=Counter)


class Thread:
    def __init__(self, code: MachineCode, arguments: bytes, work_groups: int, items: int) -> None:
        self.tally = Tally()
        self._assembly = Assembly(code.text)
        self._registers = Registers(code.chip.register_bytes)
        inline, self._payload = code.payload(arguments, work_groups, items)
        start = self._registers.start_of("r1")
        self._registers.bytes[start : start + len(inline)] = inline
        self._memories: dict[str, Any] = {"slm": mmap.mmap(-1, _SHARED_BYTES)}
        self._waiting: dict[int, int] = {}  # lanes that a branch has parked, and where they rejoin
        self._returns: list[int] = []

    def run(self) -> Tally:
        position = 0
        # Through this file, a wrong address is an error and not a crash.
        with open("/proc/self/mem", "r+b", buffering=0) as memory, numpy.errstate(all="ignore"):
            self._memories["ugm"] = memory
            while "EOT" not in (instruction := self._assembly[position]).options:
                self._waiting = {lane: at for lane, at in self._waiting.items() if at != position}
                self.tally.executed.append(self._assembly.lines[position])
                position = self._step(instruction, position + 1)
                if len(self.tally.executed) > _LONGEST_RUN:
                    raise RuntimeError("the thread does not end")
        return self.tally

    def _step(self, instruction: Instruction, following: int) -> int:
        self.tally.clocks += 1
        if instruction.opcode in ("goto", "join", "jmpi", "call", "ret"):
            return self._branch(instruction, following)
        if instruction.opcode.startswith("send"):
            self._send(instruction)
        elif instruction.opcode not in ("sync", "nop"):
            self._compute(instruction)
        return following

    def _predicate(self, instruction: Instruction) -> list[bool]:
        if not instruction.predicate:
            return [True] * len(instruction.lanes)
        name = instruction.predicate.lstrip("~")
        bits = self._registers.flag(name[:4])
        holds = [bool(bits >> lane & 1) for lane in instruction.lanes]
        if name[4:]:
            holds = [bits != 0 if "any" in name else bits == 0xFFFF] * len(holds)
        return [each != instruction.predicate.startswith("~") for each in holds]

    def _enabled(self, instruction: Instruction, predicated: bool = True) -> list[bool]:
        return [
            (holds or not predicated) and (instruction.unmasked or lane not in self._waiting)
            for lane, holds in zip(instruction.lanes, self._predicate(instruction), strict=True)
        ]

    def _branch(self, instruction: Instruction, following: int) -> int:
        labels = self._assembly.labels
        targets = [labels[name] for name in instruction.operands if name in labels]
        holds = self._predicate(instruction)
        if instruction.opcode == "jmpi":
            return targets[0] if holds[0] else following
        active = [lane for lane in range(LANES) if lane not in self._waiting]
        taking = [lane for lane in active if holds[lane % len(holds)]]
        if instruction.opcode == "join":
            return following if active else targets[0]
        if not taking:
            return following if active or instruction.opcode != "goto" else targets[0]
        if instruction.opcode == "call":
            self._returns.append(following)
            return targets[0]
        if instruction.opcode == "ret":
            return self._returns.pop()
        if targets[1] < following:  # a loop, whose finished lanes wait at its end
            self._waiting |= {lane: following for lane in active if lane not in taking}
            return targets[1]
        self._waiting |= dict.fromkeys(taking, targets[1])
        return following if len(taking) < len(active) else targets[0]

    def _compute(self, instruction: Instruction) -> None:
        registers, opcode, lanes = self._registers, instruction.opcode, len(instruction.lanes)
        operands = [registers.operand(text, lanes) for text in instruction.operands]
        # An engine computes one register's worth in a clock, and narrow types count as 32 bits.
        widest = max(4, *(operand.dtype.itemsize for operand in operands))
        clocks = -(-lanes * widest // registers.size) * (_MATH_SLOWDOWN if opcode == "math" else 1)
        self.tally.clocks += clocks - 1

        copies = opcode in ("mov", "sel") and not instruction.condition
        if copies and all(o.dtype == operands[0].dtype and not o.modifiers for o in operands):
            operands = [operand.as_bits() for operand in operands]
        target, *sources = operands
        rows = list(zip(*map(registers.read, sources), strict=True))
        enabled = self._enabled(instruction, predicated=opcode != "sel")
        test = CONDITIONS.get(instruction.condition)
        if opcode in ("sel", "csel"):
            firsts = self._predicate(instruction)
            if test:  # a minimum or maximum drops a NaN
                firsts = [test(r[2], 0) if r[2:] else test(*r) or r[1] != r[1] for r in rows]
            chosen = [row[not first] for row, first in zip(rows, firsts, strict=True)]
            return registers.write(target, chosen, enabled)
        if test and opcode == "cmp":
            self._set_flags(instruction, [test(*row) for row in rows], enabled)
            return registers.write(target.as_bits(), [-int(test(*row)) for row in rows], enabled)

        # Arc A, the one with narrow registers, has no `macl` and writes it this way.
        if opcode == "mach" and registers.size == 32 and "AccWrEn" not in instruction.options:
            opcode = "macl"
        sizes = (8 * operand.dtype.itemsize for operand in (sources[0], target))
        function = lane_function(opcode, instruction.function, *sizes)
        if opcode in CARRIES:
            carries = [CARRIES[opcode](*row) for row in rows]
            registers.write(self._accumulator_for(target), carries, enabled)
        registers.write(target, [function(*row) for row in rows], enabled)
        if test:
            self._set_flags(instruction, [test(r, 0) for r in registers.read(target)], enabled)

    def _accumulator_for(self, target: Operand) -> Operand:
        part = target.offsets[0] % self._registers.size // 4
        return self._registers.operand(f"acc0.{part}:ud", len(target.offsets))

    def _set_flags(self, instruction: Instruction, holds: list[bool], enabled: list[bool]) -> None:
        bits = self._registers.flag(instruction.flag)
        for lane, value, writes in zip(instruction.lanes, holds, enabled, strict=True):
            if writes:
                bits = bits & ~(1 << lane) | int(value) << lane
        self._registers.set_flag(instruction.flag, bits)

    def _send(self, instruction: Instruction) -> None:
        registers = self._registers
        received, addresses, sent = map(registers.start_of, instruction.operands[:3])
        if "bti[255]" in instruction.comment or instruction.function == "dc0":
            return self._load_payload(instruction, received, addresses)
        access = _ACCESS.search(instruction.comment)
        if not access:
            if "fence" in instruction.comment or instruction.function == "gtwy":
                return None
            raise NotImplementedError(f"add the message{instruction.comment} to {__file__}")

        size, count = int(access["bits"]) // 8, int(access["count"] or 1)
        loads = access["verb"] == "load"
        # A lane's values lie in successive registers, unless one lane moves a whole block.
        used = int(access["received" if loads else "sent"])
        stride = size if access["block"] else used // count * registers.size
        start, slot = received if loads else sent, max(size, 4)
        memory = self._memories[access["memory"]]
        kind = "uq" if access["address"] == "64" else "ud"
        lanes = len(instruction.lanes)
        places = registers.read(registers.operand(f"{instruction.operands[1]}:{kind}", lanes))
        for lane in numpy.flatnonzero(self._enabled(instruction)).tolist():
            place = places[lane] + _displacement(instruction)
            # The compiler marks an address in shared memory with a high bit, which Xe ignores.
            memory.seek(place % _SHARED_BYTES if access["memory"] == "slm" else place)
            for index in range(count):
                at = start + index * stride + lane * slot
                if loads:
                    registers.bytes[at : at + slot] = memory.read(size).ljust(slot, b"\0")
                else:
                    memory.write(registers.bytes[at : at + size])
            if access["memory"] == "ugm":
                (self.tally.loaded if loads else self.tally.stored)[size * count] += size * count

    def _load_payload(self, instruction: Instruction, received: int, header: int) -> None:
        """The kernel's first instructions fetch its argument and the work-items' numbers."""
        file = self._registers.bytes
        at = header + 8 * (instruction.function == "dc0")
        offset = int.from_bytes(file[at : at + 4], "little") + _displacement(instruction)
        size = int(instruction.comment.partition("rd:")[2].partition(";")[0]) * self._registers.size
        file[received : received + size] = self._payload[offset : offset + size].ljust(size, b"\0")


def _displacement(instruction: Instruction) -> int:
    return sum(int(each, 0) for each in _DISPLACEMENT.findall(instruction.comment))
