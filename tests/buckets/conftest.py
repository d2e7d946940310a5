"""Buckets on loopback: emulators stand in for Google Cloud Storage and for S3."""

import contextlib
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import pytest

from jaxemb.storage.buckets import client
from jaxemb.storage.paths import filesystem, locate
from tests.conftest import missing
from tests.processes import free_port, wait_until

# With its default queue of five, the emulator drops requests that come together.
# gcsfs ends an upload with LF and a boundary, and the emulator's parser of mail takes a CR before
# them for a part of the line end. It is given a CR of its own, or it would cut the file's last.
# It also ignores ifGenerationMatch=0, with which Google creates an object only if there is none.
GCS = r"""
import contextlib, email.parser, http, re, socketserver, sys
from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import objects

class Parser(email.parser.BytesParser):
    def parsebytes(self, text):
        is_bare = re.match(rb"[^\n]*\r\n--[^\r\n]+\n", text)
        body, _, boundary = text.rpartition(b"\n")
        return super().parsebytes(body + b"\r\n" + boundary if is_bare else text)

def upload(request, response, storage, plain=objects._multipart_upload):
    name = request.params["bucket_name"], request.data["meta"]["name"]
    if request.query.get("ifGenerationMatch") == ["0"]:
        with contextlib.suppress(objects.NotFound):
            storage.get_file_obj(*name)
            response.status = http.HTTPStatus.PRECONDITION_FAILED
            return
    plain(request, response, storage)

objects._multipart_upload = upload
server.BytesParser = Parser
socketserver.TCPServer.request_queue_size = 1024
server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="runs").run()
"""


@pytest.fixture(scope="session", autouse=True)
def _offline():
    """Cloud clients look for credentials on the network, whatever they are told."""
    routes = Path("/proc/net/route")
    if not routes.exists() or routes.read_text().splitlines()[1:]:
        missing("needs a network of loopback alone: see docs/development.md")


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextlib.contextmanager
def running(*words, port=None):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, *map(str, words)], **quiet)
    try:
        wait_until(lambda: not port or is_listening(port), process)
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def _google(need):
    need("gcp_storage_emulator")
    port, closed = free_port(), f"127.0.0.1:{free_port()}"
    settings = {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{port}",
        "FSSPEC_GS_TOKEN": "anon",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCE_METADATA_ROOT": closed,
        "GCE_METADATA_HOST": closed,
        "JAXEMB_CLAIM_SECONDS": "6",
    }
    with pytest.MonkeyPatch.context() as patch, running("-c", GCS, port, port=port):
        for name, value in settings.items():
            patch.setenv(name, value)
        fsspec.config.set_conf_env(fsspec.config.conf)
        yield


@pytest.fixture
def bucket(_google):
    return locate(f"gs://runs/{uuid.uuid4().hex[:8]}")


@pytest.fixture
def s3(need, monkeypatch):
    need("moto")
    port = free_port()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    # The client of an earlier test has another port.
    client.cache_clear()
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    with running("-m", "moto.server", "-H", "127.0.0.1", "-p", port, port=port):
        filesystem("s3://corpora").mkdir("corpora")
        yield locate("s3://corpora/mine")


@pytest.fixture
def dask(need, _google):
    """A scheduler's address, and its two workers."""
    distributed, port = need("distributed"), free_port()
    address, local = f"tcp://127.0.0.1:{port}", ("--host", "127.0.0.1", "--no-dashboard")
    served = ("--dashboard-address", "127.0.0.1:0")
    worker = ("-m", "distributed.cli.dask_worker", address, "--nthreads=1", "--no-nanny")
    with (
        running("-m", "distributed.cli.dask_scheduler", "--port", port, *local, *served, port=port),
        running(*worker, *local, *served) as first,
        running(*worker, *local, *served) as second,
    ):
        with distributed.Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, (first, second)
