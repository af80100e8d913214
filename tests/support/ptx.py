"""Runs the few PTX instructions that decode weights, since the interpreter has no inline assembly."""

from types import SimpleNamespace

import numpy as np
import torch
from triton.runtime import interpreter


def _lop3(a, b, c, table):
    terms = [
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if table[0] >> row & 1
    ]
    return np.bitwise_or.reduce(terms)


def _prmt(a, b, selectors):
    source, result = a.astype(np.uint64) | b.astype(np.uint64) << 32, 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (source >> 8 * (selector & 7) & 0xFF).astype(np.uint32)
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def _fma(dtype):
    def fma(*registers):
        a, b, c = (torch.from_numpy(bits.view(np.int16).copy()).view(dtype).double() for bits in registers)
        return (a * b + c).to(dtype).view(torch.int16).numpy().view(np.uint32)

    return fma


_INSTRUCTIONS = {
    "mov.b32": np.copy,
    "and.b32": np.bitwise_and,
    "shr.b32": np.right_shift,
    "add.u32": np.add,
    "mul.lo.u32": np.multiply,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "fma.rn.bf16x2": _fma(torch.bfloat16),
    "fma.rn.f16x2": _fma(torch.float16),
}


def inline_asm(builder, ptx, constraints, arguments, types, is_pure, pack):
    """For arguments that each fill one register, and results of 16 bits."""
    if ptx == "mov.b32 $0, $1;":  # of any type
        return SimpleNamespace(get_result=arguments.__getitem__)
    per_result, shape = pack // 2, arguments[0].data.shape
    outputs, count = len(types) * per_result, arguments[0].data.size // pack
    assert constraints.split(",") == ["=r"] * outputs + ["r"] * len(arguments)
    assert all(argument.data.itemsize * pack == 4 for argument in arguments)
    registers = {
        f"${outputs + i}": np.ascontiguousarray(argument.data).reshape(-1).view(np.uint32)
        for i, argument in enumerate(arguments)
    }
    for line in ptx.strip("{ };").split(";"):
        name, target, *sources = line.replace(",", " ").split()
        if name != ".reg":
            values = [
                np.full(count, int(source, 0), np.uint32) if source[0].isdigit() else registers[source]
                for source in sources
            ]
            registers[target] = _INSTRUCTIONS[name](*values)
    results = []
    for i, kind in enumerate(types):
        bits = np.stack([registers[f"${i * per_result + j}"] for j in range(per_result)], -1)
        values = bits.view(interpreter._get_np_dtype(kind.scalar)).reshape(shape)
        results.append(interpreter.TensorHandle(values, kind.scalar))
    return SimpleNamespace(get_result=results.__getitem__)
