"""The device `sim`. SIMULATED_DEVICES lists those that a process sees, as CUDA_VISIBLE_DEVICES does: `0` or `0,1`."""

import ctypes
from pathlib import Path


def load():
    import torch

    from simulated_device import collectives, operators, runtime

    torch.utils.rename_privateuse1_backend("sim")
    backend = ctypes.CDLL(str(Path(__file__).with_name("backend.so")))
    backend.set_default_generator(ctypes.c_void_p(runtime.generator._cdata))
    torch._register_device_module("sim", runtime)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    operators.register()
    collectives.register()
