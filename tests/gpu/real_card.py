"""What the checks' tasks do with a real card. stand_in_card.py has the same names."""

import ctypes

import torch

DEVICE, BACKEND, FLIGHT_RECORDER = "cuda", "nccl", "_dump_nccl_trace_json"
# The driver compiles this kernel itself, so no compiler is needed.
_WRITE_TO_NOWHERE = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry stray() {
  .reg .u64 address;
  .reg .u32 value;
  mov.u64 address, 8;
  mov.u32 value, 1;
  st.global.u32 [address], value;
  ret;
}
"""


def visible_uuids():
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"GPU-{card.uuid}" for card in cards]


def choose(index):
    torch.cuda.set_device(index)


def exhaust_memory():
    torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device=DEVICE)


def access_illegally():
    torch.ones(1, device=DEVICE).item()  # This makes the context.
    driver, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuModuleLoadData(ctypes.byref(module), _WRITE_TO_NOWHERE) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"stray") == 0
    assert driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None) == 0
    torch.cuda.synchronize()
