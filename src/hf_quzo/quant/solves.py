"""Where factorizations run. Apple's MPS has no float64 and few of them, so anywhere but on CUDA that is the CPU."""

from torch import Tensor


def for_solving(matrix: Tensor) -> Tensor:
    return matrix if matrix.is_cuda else matrix.cpu()
