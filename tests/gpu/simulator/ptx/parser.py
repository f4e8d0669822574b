"""Reads a kernel's PTX into a list of instructions."""

import re
from typing import NamedTuple

import numpy as np

_KINDS = {"b": "uint", "u": "uint", "s": "int", "f": "float"}
DTYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits}")
    for letter, kind in _KINDS.items()
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
# A pair of numbers is kept as its bits.
DTYPES |= {"pred": np.dtype(bool), "f16x2": DTYPES["b32"], "f32x2": DTYPES["b64"]}


class Address(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    """``@guard name.modifier.modifier operand, operand``. A vector operand is a list."""

    text: str
    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    #: Those of the modifiers' types: the result's first, and the sources' last.
    dtypes: tuple[np.dtype, ...]
    operands: tuple[str | list[str] | Address, ...]


class Kernel(NamedTuple):
    name: str
    parameters: list[str]
    threads: int
    shared_bytes: int
    instructions: list[Instruction]
    labels: dict[str, int]
    #: The bytes in each register. A numbered family, such as %r1 and %r2, is listed as %r.
    widths: dict[str, int]


def parse(ptx, shared_bytes):
    head, body = ptx[ptx.index(".entry") :].split("{", 1)
    body = body.split("// -- End function")[0].split(".section")[0]
    body = re.sub(r"(?m)//.*|^\s*\.(loc|file)\b.*", "", body)
    body = re.sub(r"(?m)^\s*[\w$]+:\s*$", r"\g<0>;", body)  # a label becomes a statement
    instructions, labels, widths = [], {}, {}
    for statement in body.split(";"):
        statement = statement.lstrip("{} \n\t").rstrip()
        if declared := re.match(r"\.reg\s+\.(\w+)\s+(.*)", statement, re.S):
            for register in declared[2].split(","):
                widths[register.split("<")[0].strip()] = DTYPES[declared[1]].itemsize
        elif statement.endswith(":"):
            labels[statement[:-1]] = len(instructions)
        elif statement and not statement.startswith(".pragma"):
            instructions.append(_instruction(" ".join(statement.split())))
    name = re.match(r"\.entry (\w+)", head)[1]
    threads = int(re.search(r"\.(?:reqntid|maxntid) (\d+)", head)[1])
    parameters = re.findall(r"\w+_param_\d+", head)
    return Kernel(name, parameters, threads, shared_bytes, instructions, labels, widths)


def _instruction(text):
    guard, opcode, rest = re.match(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
    name, *modifiers = opcode.split(".")
    dtypes = tuple(DTYPES[x] for x in modifiers if x in DTYPES)
    operands = tuple(map(_operand, re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", rest)))
    return Instruction(text, guard, name, tuple(modifiers), dtypes, operands)


def _operand(text):
    if text[0] == "{":
        return re.findall(r"[^{},\s]+", text)
    if text[0] == "[":
        base, *offsets = re.findall(r"[^][+\s]+", text)
        return Address(base, sum(int(x, 0) for x in offsets))
    return text
