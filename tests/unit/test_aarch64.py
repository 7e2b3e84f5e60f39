"""The native primitives keep their memory order on AArch64, where plain accesses are unordered."""

import platform

import llvmlite.binding as llvm
import pytest
from llvmlite import ir
from numba.core.registry import cpu_target

from shmem.abi.rma import Atomic
from shmem.native import intrinsics
from shmem.native.atomics import atomic_access

WORD = ir.IntType(64)
TRIPLE = "aarch64-unknown-linux-gnu"
SUFFIXES = {1: "b", 2: "h", 4: "", 8: ""}
# With the large system extensions, "al" means acquire and release.
LSE_INSTRUCTIONS = {
    Atomic.SET: "swpal",
    Atomic.ADD: "ldaddal",
    Atomic.AND: "ldclral",
    Atomic.OR: "ldsetal",
    Atomic.XOR: "ldeoral",
    Atomic.COMPARE_SWAP: "casal",
}


@pytest.fixture(autouse=True)
def target_aarch64(monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")


def compile_assembly(primitive, *arguments, features="+lse"):
    """Return the assembly of a call of `primitive`. An argument of None is a run-time word."""
    signature, generate = primitive.__wrapped__(None, *arguments)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(WORD, [WORD] * len(arguments)), "probe")
    builder = ir.IRBuilder(function.append_basic_block())
    values = [
        word if constant is None else WORD(int(constant))
        for word, constant in zip(function.args, arguments, strict=True)
    ]
    result = generate(cpu_target.target_context, builder, signature, values)
    builder.ret(result if result.type == WORD else WORD(0))

    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(features=features, opt=2)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed).split()


@pytest.mark.parametrize(
    ("name", "n_arguments", "words"),
    [
        ("load_acquire", 1, {"ldar"}),
        ("store_release", 2, {"stlr"}),
        ("atomic_add", 2, {"ldaddal"}),
        ("atomic_or", 2, {"ldsetal"}),
        ("atomic_exchange", 2, {"swpal"}),
        ("atomic_compare_exchange", 3, {"casal"}),
        ("full_fence", 0, {"dmb", "ish"}),
        ("streaming_fence", 0, {"dmb", "ish"}),
        ("cpu_relax", 0, {"yield"}),
    ],
)
def test_word_primitive_on_aarch64_emits_ordered_instruction(name, n_arguments, words):
    assert words <= set(compile_assembly(getattr(intrinsics, name), *[None] * n_arguments))


@pytest.mark.parametrize("operation", Atomic)
def test_atomic_access_every_width_emits_ordered_instruction(operation):
    for width, suffix in SUFFIXES.items():
        arguments = operation, None, width, None, None
        lse = compile_assembly(atomic_access, *arguments)
        baseline = compile_assembly(atomic_access, *arguments, features="")
        if operation is Atomic.FETCH:
            assert f"ldar{suffix}" in lse and f"ldar{suffix}" in baseline
        else:
            assert LSE_INSTRUCTIONS[operation] + suffix in lse
            assert f"ldaxr{suffix}" in baseline and f"stlxr{suffix}" in baseline
