"""The coordinator and the gRPC control plane."""
