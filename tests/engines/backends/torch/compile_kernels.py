"""Compiles the Triton kernels to machine code, which needs no card, and prints their shared memory.

It runs in a process of its own, since Triton either interprets or compiles, from its import on.
"""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from edgespec_engines.backends.torch import fused_kernels


def compile_for(capability, kernel, dtype, constants):
    types = dict.fromkeys(["query", "key", "value", "output"], f"*{dtype}")
    types |= {"tiles": "*i64", "positions": "*i64", "node_positions": "*i32", "scaling": "fp32"}
    constants = {name: constants[name] for name in kernel.arg_names if name.isupper()}
    signature = {
        name: "constexpr" if name in constants else types.get(name, "i32")
        for name in kernel.arg_names
    }
    return triton.compile(
        ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32)
    )


if __name__ == "__main__":
    for capability, dtype, dim, chunk, softcap in [
        (90, "bf16", 128, 64, 0.0),
        (86, "bf16", 256, 32, 50.0),
        (86, "fp32", 16, 64, 0.0),
    ]:
        shape = {"HEADS": 32, "KV_HEADS": 8, "DIM": dim, "PADDED_DIM": dim}
        for kernel in (fused_kernels.store, fused_kernels.attend):
            compiled = compile_for(
                capability, kernel, dtype, shape | {"CHUNK": chunk, "SOFTCAP": softcap}
            )
            print(compiled.metadata.shared)
