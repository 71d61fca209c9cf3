"""A SeaweedFS S3 server on loopback that requires credentials, behind a fault-injection proxy."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from pyarrow import fs

from tests.support.s3_proxy import FaultInjectionProxy

BUCKET = "tipray"
SERVICES = ("master", "volume", "filer", "s3")
STARTUP_TIMEOUT_SECONDS = 90
SKIP_REASON = "needs SeaweedFS: put `weed` on PATH (conda-forge's seaweedfs)"


def is_server_installed():
    return shutil.which("weed") is not None


class S3Server(ExitStack):
    """`environment` routes tipray through `proxy`. `upload` and `read_objects` bypass it."""

    def __init__(self):
        super().__init__()
        self.key, self.secret = f"AK{secrets.token_hex(9)}", secrets.token_hex(20)
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self):
        directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="weed", dir="/tmp")))
        keys = [{"accessKey": self.key, "secretKey": self.secret}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [user]}))
        names = [f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
        ports = dict(zip(names, find_free_ports(len(names)), strict=True))
        options = ports | {
            "dir": directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",  # no election to wait for
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "s3": "true",
            "s3.config": directory / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": directory / "s3.sock",
            "filer.localSocket": directory / "filer.sock",
        }
        for service in SERVICES:  # these paths are not configurable
            socket_path = Path(
                f"/tmp/seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock"
            )
            self.callback(socket_path.unlink, missing_ok=True)
        log = directory / "weed.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [
                    shutil.which("weed"),
                    "server",
                    *(f"-{key}={value}" for key, value in options.items()),
                ],
                stdout=file,
                stderr=file,
                cwd=directory,
                # GOGC spends memory to save CPU, which the server shares with its client.
                env={"HOME": str(directory), "TMPDIR": str(directory), "GOGC": "800"},
            )
        self.enter_context(process)
        self.callback(process.kill)
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        self.filesystem = fs.S3FileSystem(
            access_key=self.key,
            secret_key=self.secret,
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{ports['s3.port']}",
            allow_bucket_creation=True,
            allow_delayed_open=True,
            request_timeout=STARTUP_TIMEOUT_SECONDS,
            retry_strategy=fs.AwsDefaultS3RetryStrategy(2),
        )
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not self._is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)
        self.proxy = FaultInjectionProxy(ports["s3.port"])
        self.callback(self.proxy.close)
        self.environment = {
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.proxy.port}",
            "AWS_ENDPOINT_URL_S3": "",
            "AWS_SESSION_TOKEN": "",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def _is_ready(self):
        try:
            self.filesystem.create_dir(BUCKET)
            self._put(f"{BUCKET}/.ready", bytes(10_000))  # large enough to require a volume
        except OSError:
            return False
        return True

    def _put(self, path, content):
        with self.filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(content)

    def create_prefix(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def upload(self, directory, uri=None):
        """Upload the files below `directory`, and return their prefix URI."""
        uri = uri or self.create_prefix()

        def upload_file(file):
            self._put(
                f"{uri.removeprefix('s3://')}/{file.relative_to(directory)}", file.read_bytes()
            )

        with ThreadPoolExecutor(8) as executor:
            list(
                executor.map(upload_file, (path for path in directory.rglob("*") if path.is_file()))
            )
        return uri

    def read_objects(self, uri):
        """Return the content of every object below `uri`, by its path."""
        entries = self.filesystem.get_file_info(
            fs.FileSelector(uri.removeprefix("s3://"), True, True)
        )
        files = (entry.path for entry in entries if entry.is_file)
        return {path: self.filesystem.open_input_file(path).read() for path in files}


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in sockets]
