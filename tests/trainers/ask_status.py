"""Prints those of the given addresses at which a TensorFlow server answers."""

import contextlib
import sys

import grpc

for address in sys.argv[1:]:
    channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    with channel, contextlib.suppress(grpc.RpcError):
        channel.unary_unary("/tensorflow.WorkerService/GetStatus")(b"", timeout=30)
        print(address)
