"""Emulators of Azure Blob Storage and Google Cloud Storage on loopback.

Each `environment` has a key or names an emulator, so no client looks for default credentials.
`create_proxied_prefix` returns a URI whose requests pass through `proxy`.
"""

import base64
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

from tests.support.s3 import BUCKET, STARTUP_TIMEOUT_SECONDS, find_free_ports
from tests.support.s3_proxy import FaultInjectionProxy

AZURITE_SKIP_REASON = "needs Azurite: put `azurite-blob` on PATH (npm's azurite)"
ACCOUNT_NAME = "tests"


def is_azurite_installed():
    return shutil.which("azurite-blob") is not None


class _Emulator(ExitStack):
    def __init__(self):
        super().__init__()
        (self.port,) = find_free_ports(1)
        try:
            self.proxy = FaultInjectionProxy(self.port)
            self.callback(self.proxy.close)
            self._start()
        except BaseException:
            self.close()
            raise

    def _start_process(self, command, **environment):
        directory = self.enter_context(tempfile.TemporaryDirectory())
        process = subprocess.Popen(
            command,
            cwd=directory,
            env={"HOME": directory, "PATH": os.environ["PATH"]} | environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.enter_context(process)
        self.callback(process.kill)
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not _is_listening(self.port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command} did not start")
            time.sleep(0.1)


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class AzureEmulator(_Emulator):
    """Azurite, whose accounts have a flat namespace."""

    def _start(self):
        from azure.storage.blob import BlobServiceClient

        from tipray.filesystem.azure import API_VERSION

        self.secret = base64.b64encode(secrets.token_bytes(32)).decode()
        options = "--silent --disableTelemetry --inMemoryPersistence --skipApiVersionCheck"
        self._start_process(
            ["azurite-blob", *options.split(), "--blobHost=127.0.0.1", f"--blobPort={self.port}"],
            AZURITE_ACCOUNTS=f"{ACCOUNT_NAME}:{self.secret}",
        )
        self.url = f"http://127.0.0.1:{self.proxy.port}/{ACCOUNT_NAME}"
        connection = f"AccountName={ACCOUNT_NAME};AccountKey={self.secret};BlobEndpoint={self.url}"
        self.environment = {"AZURE_STORAGE_CONNECTION_STRING": connection}
        client = BlobServiceClient.from_connection_string(connection, api_version=API_VERSION)
        client.create_container(BUCKET)

    def create_prefix(self):
        return f"abfs://{BUCKET}/{secrets.token_hex(4)}"

    create_proxied_prefix = create_prefix


class GcsEmulator(_Emulator):
    def _start(self):
        options = f"start --host=127.0.0.1 --port={self.port} --in-memory --default-bucket={BUCKET}"
        self._start_process([sys.executable, "-m", "gcp_storage_emulator", *options.split()])
        # Some calls of pyarrow's client hold the GIL, which a proxy in this process needs too.
        self.environment = {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{self.port}",
            "GOOGLE_APPLICATION_CREDENTIALS": "",
        }

    def create_prefix(self):
        return f"gs://{BUCKET}/{secrets.token_hex(4)}"

    def create_proxied_prefix(self):
        return f"{self.create_prefix()}?endpoint_override=127.0.0.1:{self.proxy.port}&scheme=http"
