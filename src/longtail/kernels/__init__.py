"""Kernels for the CPU (Numba) and the GPU (Triton), behind `interface.Kernels`."""

from longtail.core.errors import InputError
from longtail.kernels.catalog import Catalog
from longtail.kernels.cpu.backend import CpuKernels
from longtail.kernels.interface import Kernels


def kernels_for(catalog: Catalog) -> Kernels:
    if catalog.device.type == "cpu":
        return CpuKernels(catalog)
    require_triton()
    from longtail.kernels.cuda.backend import CudaKernels

    return CudaKernels(catalog)


def require_triton() -> None:
    try:
        from longtail.kernels.cuda.toolchain import require_toolchain
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise InputError(
            "Tables on a GPU need Triton, which comes with the CUDA builds of torch for Linux. "
            "Install it with `pip install triton`, or use device='cpu'."
        ) from error
    require_toolchain()
