"""gRPC's health service in its C implementation: `check HOST:PORT` or `serve HOST:PORT`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

SERVICE = "grpc.health.v1.Health"
SERVING = b"\x08\x01"
command, address = sys.argv[1:]

if command == "check":
    channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    assert channel.unary_unary(f"/{SERVICE}/Check")(b"") == SERVING
    assert next(channel.unary_stream(f"/{SERVICE}/Watch")(b"")) == SERVING
    print("checked and watched")
else:
    server = grpc.server(ThreadPoolExecutor(1))
    methods = {"Check": grpc.unary_unary_rpc_method_handler(lambda *_: SERVING)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(SERVICE, methods)]
    )
    server.add_insecure_port(address)
    server.start()
    print("listening", flush=True)
    server.wait_for_termination()
