"""The Triton kernels compile for real GPU architectures. Compiling needs no GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

from megatron_ext.ops.residual import Branch
from megatron_ext.ops.segments import AttentionPlan, Segments
from tests.helpers.ranks import run_on_ranks

triton = pytest.importorskip("triton", reason="torch installs Triton only on Linux")
pytestmark = pytest.mark.skipif(
    "TRITON_INTERPRET" in os.environ, reason="the interpreter compiles nothing"
)

SHARED_MEMORY_BYTES = {90: 227 * 1024, 86: 99 * 1024}  # per program, on H100 and A10


def replace_launch_with_compile(capability):
    from triton.backends.compiler import GPUTarget

    compiled = []
    run = triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(
        run(*args, **kwargs | {"warmup": True})
    )
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=1)
    return compiled


def compile_all_kernels(capability, dtype, head_size):
    """Compile with all options enabled. Return each kernel's shared memory and use of TF32."""
    from megatron_ext.ops.cuda import attention, gelu, residual

    def create_zeros(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    compiled = replace_launch_with_compile(capability)
    seed = torch.tensor(1)
    segments = Segments.from_lengths([100, 28])
    hidden_size = 16 * head_size
    plan = AttentionPlan(segments, segments, 64, 0, 0.125, 6554, seed)
    bias = create_zeros(16, 256, dtype=torch.float32)
    branch = Branch(create_zeros(128, hidden_size), create_zeros(hidden_size), 0.1, seed)
    outputs = [
        attention.FlashAttention.apply(create_zeros(128, 16, 3, head_size), None, bias, plan),
        gelu.BiasGelu.apply(create_zeros(128, 4 * hidden_size), create_zeros(4 * hidden_size)),
        *residual.add_and_norm(
            create_zeros(128, hidden_size), branch, torch.nn.LayerNorm(hidden_size, dtype=dtype)
        ),
    ]
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    return [(kernel.metadata.shared, "tf32" in kernel.asm["ptx"]) for kernel in compiled]


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size"),
    [(90, torch.bfloat16, 64), (86, torch.float16, 128), (86, torch.float32, 128)],
    ids=str,
)
def test_kernels_compile_within_shared_memory_and_without_tf32(capability, dtype, head_size):
    (kernels,) = run_on_ranks(0, compile_all_kernels, capability, dtype, head_size)
    assert len(kernels) == 7
    for shared_memory, uses_tf32 in kernels:
        assert shared_memory <= SHARED_MEMORY_BYTES[capability] and not uses_tf32
