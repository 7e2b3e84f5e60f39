"""Encoding of a program into the words that the executor reads, and its disassembly."""

from array import array
from itertools import accumulate

from shmem.abi.executor import HEADER_WORDS, Opcode
from shmem.program.builder import Instruction, Label, ProgramBuilder, Register, Value
from shmem.program.executable import EncodedProgram


def encode_program(builder: ProgramBuilder) -> EncodedProgram:
    instructions = [*builder.instructions, Instruction(Opcode.STOP, ())]
    offsets = [0, *accumulate(HEADER_WORDS + len(operands) for _, operands in instructions)]
    indices: dict[Value, int] = {register: index for index, register in enumerate(builder.inputs)}
    words = array("q")
    for opcode, operands in instructions:
        words.extend((opcode, len(operands)))
        for operand in operands:
            value = offsets[operand.instruction] if isinstance(operand, Label) else operand
            words.append(indices.setdefault(value, len(indices)))
    registers = array("q", (0 if isinstance(value, Register) else value for value in indices))
    max_operands = max(len(operands) for _, operands in instructions)
    return EncodedProgram(words, registers, max_operands, builder.objects)


def disassemble_program(builder: ProgramBuilder) -> str:
    """Return one numbered line per instruction. Inputs are the first registers."""
    names = {register: f"r{index}" for index, register in enumerate(builder.inputs)}

    def format_operand(operand: Value | Label) -> str:
        if isinstance(operand, Label):
            return f"@{operand.instruction}"
        if isinstance(operand, Register):
            return names.setdefault(operand, f"r{len(names)}")
        return hex(operand) if operand >= 1 << 32 else str(operand)

    return "\n".join(
        f"{index:4} {opcode.name.lower()} {', '.join(map(format_operand, operands))}"
        for index, (opcode, operands) in enumerate(builder.instructions)
    )
