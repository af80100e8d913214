"""Reads Hopper's machine code for what ptxas 12.8 is known to get wrong."""

import re
import subprocess

import triton

INSTRUCTION = re.compile(r"\*/\s+(@!?U?P\w+ )?([A-Z]\S*) ?([^;]*);")
LABEL = re.compile(r"\.L_x_\d+")
WORD = (1 << 32) - 1
MOVES = ("UMOV", "MOV", "R2UR", "IMAD.MOV.U32", "IMAD.MOV", "IMAD.U32")
SUMS = ("UIADD3", "UIADD3.X", "IADD3", "IADD3.X", "VIADD")


def listing_of(kernel, folder):
    (folder / "kernel").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", folder / "kernel"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def early_reads(listing):
    """The instructions that read an MMA's sums before the wait for it."""
    in_flight, found = set(), []
    for _, name, operands in INSTRUCTION.findall(listing):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if name.startswith(("HGMMA", "QGMMA")):
            in_flight.update(range(registers[0], registers[0] + int(name.split("x")[1]) // 2))
        elif name.startswith("WARPGROUP.DEPBAR") and operands.strip().endswith("0x0"):
            in_flight.clear()
        elif in_flight.intersection(registers[1:] if re.match(r"R\d", operands) else registers):
            found.append(f"{name} {operands}")
    return found


def predicated_reductions(listing):
    """The reductions over a warp that have a predicate. Short of registers, ptxas can take the wrong one."""
    found = INSTRUCTION.findall(listing)
    return [f"{predicate}{name}" for predicate, name, _ in found if predicate and name.startswith("REDUX")]


def _after(register, distance):
    return re.sub(r"\d+", lambda number: str(int(number[0]) + distance), register)


def _value(operand, known):
    if "0x" in operand and "[" not in operand:
        return int(operand, 16) & WORD
    return 0 if operand.lstrip("-").endswith("RZ") else known.get(operand)


def _high_word(operand, known):
    if not (register := re.fullmatch(r"(-?)(UR\d+)", operand)):
        return 0 if _value(operand, known) is not None else None
    value = known.get(_after(register[2], 1))
    return value ^ WORD if register[1] and value is not None else value


def _results(name, operands, known):
    """What an instruction writes: a constant, or None. Carries count as 0."""
    operands = [own.removesuffix(".reuse") for own in operands if not re.match(r"!?U?P[\dT]", own)]
    if not operands or not re.fullmatch(r"U?R\d+", operands[0]) or "SETP" in name:
        return {}
    target, *sources = operands
    if name == "UIADD3.64":
        words = [_high_word(own, known) for own in sources]
        return {target: None, _after(target, 1): None if None in words else sum(words) & WORD}
    values = [_value(own, known) for own in sources]
    if name == "SWAP":
        return {target: values[0], sources[0]: known.get(target)}
    if name in MOVES + SUMS and None not in values:
        return {target: sum(values) & WORD}
    if name == "IMAD.X" and None not in values:
        return {target: (values[0] * values[1] + values[2]) & WORD}
    if name == "CS2R":
        return dict.fromkeys([target, _after(target, 1)], values[0])
    width = 4 if ".128" in name else 2 if ".64" in name or "WIDE" in name else 1
    return {_after(target, i): None for i in range(width)}


def _join_swap(code):
    """ptxas may swap two registers by three exclusive ors. If they end the code, they become one step."""
    pair = code[-1][2][1:3]
    if len(pair) == 2:
        swap = [(None, "ULOP3.LUT", [own, *pair, "URZ", "0x3c", "!UPT"]) for own in (*pair, pair[0])]
        if code[-3:] == swap:
            code[-3:] = [(None, "SWAP", pair), (None, "NOP", []), (None, "NOP", [])]


def stray_descriptors(listing):
    """The MMAs that read a descriptor of shared memory whose high word is not a valid constant.

    That word holds only the swizzle and a stride. Constants are followed along every branch.
    """
    code, labels = [], {}
    for line in listing.splitlines():
        if label := LABEL.match(line):
            labels[label[0]] = len(code)
        elif found := INSTRUCTION.search(line):
            code.append((found[1], found[2], [own.strip() for own in found[3].split(",")]))
            _join_swap(code)
    joins, entries, pending, strays = set(labels.values()), {}, [(0, {})], set()
    while pending:
        start, known = pending.pop()
        for at in range(start, len(code)):
            if at in joins:
                known = dict(known.items() & entries.get(at, known).items())
                if entries.get(at) == known:
                    break
                entries[at] = dict(known)
            predicate, name, operands = code[at]
            if "GMMA" in name:
                first = re.search(r"gdesc\[(UR\d+)", " ".join(operands))[1]
                for distance in (1, 3) if operands[1].startswith("gdesc") else (3,):
                    word = known.get(_after(first, distance))
                    if not word or word & 0x3FFFC000:
                        strays.add(at)
            if name.startswith("BRA"):
                pending.append((labels[LABEL.search(operands[-1])[0]], dict(known)))
            if name in ("BRA", "EXIT") and not predicate and len(operands) == 1:
                break
            for register, value in _results(name, operands, known).items():
                if value is None or (predicate and name != "R2UR" and known.get(register) != value):
                    known.pop(register, None)
                else:
                    known[register] = value
    return [f"{code[at][1]} {', '.join(code[at][2])}" for at in sorted(strays)]
