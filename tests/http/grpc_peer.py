"""Runs two gRPC backends and prints their addresses, or calls them through a port. Usage: grpc_peer.py serve|PORT"""

import os
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc  # type: ignore[import-untyped]

PATIENCE = 120


def serve():
    cancelled = threading.Event()

    def fail(_, call):
        call.set_trailing_metadata([("x-row", "7")])
        call.abort(grpc.StatusCode.NOT_FOUND, "no such row")

    def watch(_, call):
        call.add_callback(cancelled.set)
        yield b"first"
        cancelled.wait()

    servers, addresses = [], []
    for name in (b"a", b"b"):
        methods = {
            "Who": grpc.unary_unary_rpc_method_handler(lambda *_, name=name: name),
            "Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
            "Fail": grpc.unary_unary_rpc_method_handler(fail),
            "Watch": grpc.unary_stream_rpc_method_handler(watch),
            "WasCancelled": grpc.unary_unary_rpc_method_handler(lambda *_: bytes([cancelled.wait(PATIENCE)])),
        }
        server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("shop.Stock", methods)])
        addresses.append(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        server.start()
        servers.append(server)
    print(addresses, flush=True)
    threading.Event().wait()


def call(port):
    trust = grpc.ssl_channel_credentials(Path("site.pem").read_bytes())
    options = [("grpc.ssl_target_name_override", "localhost"), ("grpc.enable_http_proxy", 0)]
    channel = grpc.secure_channel(f"127.0.0.1:{port}", trust, options)

    def unary(method):
        return channel.unary_unary(method).future(b"", timeout=PATIENCE)

    assert {unary("/shop.Stock/Who").result() for _ in range(4)} == {b"a", b"b"}
    assert all(reply.result() in b"ab" for reply in [unary("/shop.Stock/Who") for _ in range(300)])

    requests = queue.Queue()
    replies = channel.stream_stream("/shop.Stock/Echo")(iter(requests.get, None), timeout=PATIENCE)
    for size in (1, 3_000_000, 5):
        requests.put(part := os.urandom(size))
        assert next(replies) == part
    requests.put(None)
    assert list(replies) == []

    failed = unary("/shop.Stock/Fail")
    assert (failed.code(), failed.details()) == (grpc.StatusCode.NOT_FOUND, "no such row")
    assert dict(failed.trailing_metadata())["x-row"] == "7"
    assert unary("/shop.Stock/Unknown").code() == grpc.StatusCode.UNIMPLEMENTED

    watched = channel.unary_stream("/shop.Stock/Watch")(b"", timeout=PATIENCE)
    assert next(watched) == b"first"
    watched.cancel()
    assert unary("/shop.Stock/WasCancelled").result() == b"\1"

    gone = unary("/shop.Gone/Who")
    assert (gone.code(), gone.details()) == (grpc.StatusCode.UNAVAILABLE, "503 Service Unavailable")


if __name__ == "__main__":
    serve() if sys.argv[1] == "serve" else call(sys.argv[1])
