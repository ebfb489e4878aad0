import pytest
import torch

from mpg.errors import format_error


def test_format_error_recognises_torch_out_of_memory():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**50)
    assert format_error(failure.value).startswith("The computer ran out of memory.")


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2.00 MiB.",
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
        "MPS backend out of memory (MPS allocated: 9.02 GB, ...)",
    ],
)
def test_format_error_recognises_gpu_out_of_memory(message):
    assert format_error(RuntimeError(message)).startswith("The GPU has too little free memory.")
