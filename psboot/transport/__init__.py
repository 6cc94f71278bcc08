"""gRPC streams between agents and the coordinator: TLS, ports and reconnecting."""
