"""Compiles the Triton kernels to machine code, which needs no card, and prints their shared memory.

It runs in a process of its own, since Triton either interprets or compiles, from its import on.
"""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from edgespec_engines.backends.torch.fused import (
    attention_kernels,
    expert_kernels,
    recurrence_kernels,
)


def compile_for(capability, kernel, dtype, constants):
    arrays = [
        "cache",
        "query",
        "key",
        "value",
        "output",
        "sinks",
        "inputs",
        "outputs",
        "weights",
        "products",
    ]
    types = dict.fromkeys(["tiles", "positions", "walks", "steps", "bounds", "order"], "*i64")
    types |= dict.fromkeys(arrays, f"*{dtype}") | {"scaling": "fp32"}
    types |= dict.fromkeys(["node_positions", "pages"], "*i32")
    constants = {name: constants[name] for name in kernel.arg_names if name.isupper()}
    signature = {
        name: "constexpr" if name in constants else types.get(name, "i32")
        for name in kernel.arg_names
    }
    source = ASTSource(kernel, signature, constants)
    print(triton.compile(source, GPUTarget("cuda", capability, 32)).metadata.shared)


if __name__ == "__main__":
    for capability, dtype, dim, chunk, softcap in [
        (90, "bf16", 128, 64, 0.0),
        (86, "bf16", 256, 32, 50.0),
        (86, "bf16", 512, 16, 0.0),
        (86, "fp32", 16, 64, 0.0),
    ]:
        shape = {"HEADS": 32, "KV_HEADS": 8, "DIM": dim, "PADDED_DIM": dim}
        for kernel in (attention_kernels.store, attention_kernels.attend):
            compile_for(capability, kernel, dtype, shape | {"CHUNK": chunk, "SOFTCAP": softcap})

    walk = {"WALK_STRIDE": 6, "STEP_STRIDE": 8}
    convolution = {"CHANNELS": 8192, "LENGTH": 4, "PADDED_LENGTH": 4, "STRIP": 128}
    compile_for(86, recurrence_kernels.convolve, "fp32", walk | convolution)
    scan = {
        "KEY_HEADS": 16,
        "KEY_SIZE": 128,
        "PADDED_KEY_SIZE": 128,
        "HEADS": 32,
        "VALUE_SIZE": 128,
    }
    scan |= {"IS_DELTA": True, "NORMALISES": True, "STRIP": 16}
    compile_for(86, recurrence_kernels.scan, "fp32", walk | scan)
    matrix = {"EXPERT_STRIDE": 2**21, "OUTPUT_STRIDE": 2048, "INPUT_STRIDE": 1}
    matrix |= {
        "OUTPUTS": 1024,
        "INPUTS": 2048,
        "TILE_ROWS": 64,
        "TILE_OUTPUTS": 64,
        "TILE_INPUTS": 128,
    }
    compile_for(86, expert_kernels.multiply_groups, "bf16", matrix)
