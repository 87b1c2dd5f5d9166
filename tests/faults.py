"""Hostile surroundings for a run: a full disk, a proxy that refuses, and a parent that adopts."""

import contextlib
import ctypes
import resource
import socketserver
import threading
import time

import psutil

PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def full_disk(file_bytes=0):
    """No file of this process can grow past that size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def refusing_proxy():
    """Yields the variables that name it, and a list of the first line of each request."""
    requests = []

    class Refuse(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline().decode())
            self.wfile.write(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_address[1]}"
        try:
            yield dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], url), requests
        finally:
            server.shutdown()


@contextlib.contextmanager
def subreaper():
    """This process adopts orphans in place of process 1, as `systemd --user` does."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def survivors(processes, seconds):
    """Names, and ends, those that are still alive after that long."""

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    left = {process: process.cmdline() for process in filter(is_alive, processes)}
    for process in left:
        process.kill()
    psutil.wait_procs(processes, timeout=0.1)
    return list(left.values())
