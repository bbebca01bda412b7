"""Performance properties of the CUDA library's machine code, which need no GPU."""

import pytest
from disassembly import MAX_STACK_BYTES, read_memory_instructions, read_stack_sizes

from szmod_ext.libraries import CUDA_LIBRARY

pytestmark = pytest.mark.skipif(
    not CUDA_LIBRARY.exists() or b"-arch sm_90" not in CUDA_LIBRARY.read_bytes(),
    reason="no CUDA library for sm_90",
)


@pytest.fixture(scope="module")
def memory_instructions():
    return read_memory_instructions(CUDA_LIBRARY)


@pytest.mark.parametrize(
    ("kernel", "variant_count", "opcodes"),
    [
        ("<Perturb,", 8, ["LDG", "STG"]),
        ("<ComputeStencil,", 8, ["LDG", "STG"]),
        ("<FillPoints<", 4, ["LDG", "STG"]),
        ("<Update<", 32, ["LDG", "STG"]),
        ("<WriteGradient<", 16, ["LDG", "STG"]),
        ("<MarkFree<", 16, ["LDG", "STG"]),
        ("<Combine<", 2, ["LDG", "STG"]),
        ("(SumKind)0>", 2, ["LDG"]),
        ("(SumKind)1>", 2, ["LDG"]),
    ],
)
def test_memory_bound_kernels_have_16_byte_accesses(
    memory_instructions, kernel, variant_count, opcodes
):
    variants = [
        instructions for name, instructions in memory_instructions.items() if kernel in name
    ]
    assert len(variants) == variant_count
    for instructions in variants:
        assert all(any(i.startswith(op) and ".128" in i for i in instructions) for op in opcodes), (
            instructions
        )


def test_fused_kernels_stay_within_stack_limit():
    sizes = {name: n for name, n in read_stack_sizes(CUDA_LIBRARY).items() if "FusedLoop" in name}
    assert len(sizes) == 12
    assert {name: size for name, size in sizes.items() if size > MAX_STACK_BYTES} == {}
