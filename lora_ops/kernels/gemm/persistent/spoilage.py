"""Notices that a NaN or an infinity in B may have reached rows that lack its adapter.

Such a value leaves its column not finite in every row of the warpgroup that multiplied it. So a warpgroup
notes which of its rows held one, over all tiles with a chunk. If all did, the program makes a careful pass.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lora_ops.kernels.gemm.persistent.ring import TILE_ROWS, halves_of, sums_layout, write_word
from lora_ops.kernels.lora.epilogue import is_not_finite

_BY_ROW = gl.constexpr(gl.SliceLayout(1, sums_layout(8)))


@gluon.jit
def zero_checksums() -> gl.tensor:
    """Starts a checksum for each of a warpgroup's rows."""
    return gl.zeros([TILE_ROWS // 2], gl.float32, _BY_ROW)


@gluon.jit
def checksums_of(sums: gl.tensor) -> gl.tensor:
    """Computes a checksum of each row, which is not finite if any of its sums is not.

    A multiply-add takes in two sums at once.
    """
    left, right = halves_of(sums)
    return gl.convert_layout(gl.sum(left * right, 1), _BY_ROW, assert_trivial=True)


@gluon.jit
def report(checksums: gl.tensor, word: gl.shared_memory_descriptor) -> None:
    """Writes 1 to `word` if the warpgroup's tiles must be done again, and else 0."""
    is_spoiled = gl.min(is_not_finite(checksums).to(gl.int32), 0)
    write_word(word, is_spoiled)
    if is_spoiled != 0:
        # TMA's stores have no order, and Gluon's own wait ends once they have read their source.
        gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; // $0", "=r", [], gl.int32, False, 1)
