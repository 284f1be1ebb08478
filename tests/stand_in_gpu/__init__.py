"""A stand-in GPU: CPU tensors that say they are on "cuda", and are held to a GPU's rules.

    with StandInGpu() as gpu:  # or the `gpu` fixture
        model = build().to("cuda")
        with gpu.counting() as waits:
            step(model)
        assert len(waits) == 1, waits

It refuses mixed devices, counts each time that the host would wait, runs Triton's interpreter,
replays CUDA graphs, and notices a read that no event or wait orders after its write. For a process
of its own, such as a rank of the command, put `ENTER` in the code that it runs first. It needs
`TRITON_INTERPRET=1` from before Triton is imported, which `conftest.py` sees to.

It cannot see NCCL, torch.compile, autocast, a race inside a kernel or through the catalog's
addresses, memory that is reused too early, or an operator that CUDA lacks.
"""

from tests.stand_in_gpu.gpu import StandInGpu

ENTER = "from tests.stand_in_gpu import StandInGpu; gpu = StandInGpu(count=8).__enter__()"

__all__ = ["ENTER", "StandInGpu"]
