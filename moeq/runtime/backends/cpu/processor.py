"""The processor that kernels are compiled for, and LLVM's compiler for it."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


@dataclass(frozen=True)
class Processor:
    """A CPU, in LLVM's words."""

    triple: str
    features: frozenset[str]
    """The extensions of the instruction set that it has, such as avx2."""

    @property
    def has_vectors(self) -> bool:
        """Whether it has the vector instructions that the kernels need: fused multiply-add, and widening of fp16."""
        return self.triple.startswith(("aarch64", "arm64")) or {"avx2", "fma", "f16c"} <= self.features

    @property
    def lanes(self) -> int:
        """The number of float32 values in a kernel's vectors. On Arm, that takes two registers."""
        return 16 if "avx512bw" in self.features else 8

    @property
    def tile(self) -> tuple[int, int]:
        """The numbers of tokens and channels in a tile whose sums fill half of the vector registers."""
        return (4, 4) if "avx512bw" in self.features else (4, 2)

    def target_machine(self) -> llvm.TargetMachine:
        """Return a new code generator. It names no model, since a virtual machine may lack some of its features."""
        features = ",".join(f"+{feature}" for feature in sorted(self.features))
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(features=features, opt=3, jit=True)


@cache
def host() -> Processor:
    """Return the processor that this program runs on."""
    features = frozenset(feature for feature, present in llvm.get_host_cpu_features().items() if present)
    return Processor(llvm.get_process_triple(), features)


def compile_module(module: ir.Module, processor: Processor) -> llvm.ExecutionEngine:
    """Compile a module into memory. Its functions stay there as long as the result lives."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), processor.target_machine())
    engine.finalize_object()
    return engine
