"""Takes the place of real_card.py in a rehearsal, over the stand-in drivers and PyTorch on the CPU."""

import ctypes
import os

import pynvml

DEVICE, BACKEND, FLIGHT_RECORDER = "cpu", "gloo", "_dump_fr_trace_json"


def visible_uuids():
    pynvml.nvmlInit()
    return [
        pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(int(entry)))
        if entry.isdecimal()
        else entry
        for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    ]


def choose(_index):
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0


def exhaust_memory():
    raise MemoryError("CUDA out of memory")


def access_illegally():
    ctypes.CDLL("libcuda.so.1").fail_kernel(700)
    raise RuntimeError("CUDA error: an illegal memory access was encountered")
