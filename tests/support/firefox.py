"""Drive a stock Firefox through Marionette, its built-in WebDriver server."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager

STARTUP_TIMEOUT_SECONDS = 90
ELEMENT_KEY = "element-6066-11e4-a52e-4f735466cecf"
KEY_CODES = {
    "Backspace": "\ue003",
    "Enter": "\ue007",
    "Control": "\ue009",
    "Escape": "\ue00c",
    "ArrowLeft": "\ue012",
    "ArrowDown": "\ue015",
    "Space": " ",
}
# No background networking. Whatever remains goes to a closed port on loopback.
PREFERENCES = {
    "marionette.port": 0,
    "app.update.enabled": False,
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "extensions.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 1,
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
    **{f"network.proxy.{scheme}": "127.0.0.1" for scheme in ("http", "ssl")},
    **{f"network.proxy.{scheme}_port": 9 for scheme in ("http", "ssl")},
    "toolkit.telemetry.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "dom.ipc.processPrelaunch.enabled": False,
}


def wait_until(get_result, timeout_seconds=30):
    """Return the first true result of `get_result`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := get_result()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.05)
    return result


class Firefox:
    """One WebDriver session. A message is its length, a colon and JSON."""

    def __init__(self, stream, download_directory):
        self._stream, self.download_directory = stream, download_directory
        self._read_message()
        self.send_command("NewSession")

    def _read_message(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def send_command(self, name, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%b" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read_message()
        assert error is None, error
        return result and result.get("value")

    def evaluate(self, expression):
        return self.send_command("ExecuteScript", script=f"return {expression}", args=[])

    def click(self, selector, count=1):
        element = self.send_command("FindElement", using="css selector", value=selector)
        move = {
            "type": "pointerMove",
            "origin": {ELEMENT_KEY: element[ELEMENT_KEY]},
            "x": 0,
            "y": 0,
        }
        clicks = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")] * count
        self.send_command(
            "PerformActions",
            actions=[{"type": "pointer", "id": "mouse", "actions": [move, *clicks]}],
        )

    def press_keys(self, *chords):
        """Press each of `chords`, such as "a", "Enter" or "Control+s"."""
        actions = []
        for chord in chords:
            keys = [
                KEY_CODES.get(key, key) for key in (chord.split("+") if len(chord) > 1 else chord)
            ]
            actions += [{"type": "keyDown", "value": key} for key in keys]
            actions += [{"type": "keyUp", "value": key} for key in reversed(keys)]
        self.send_command(
            "PerformActions", actions=[{"type": "key", "id": "keyboard", "actions": actions}]
        )


@contextmanager
def start_firefox(executable, directory):
    """Yield a headless `Firefox` whose profile and downloads are in `directory`."""
    profile, downloads = directory / "profile", directory / "downloads"
    profile.mkdir()
    downloads.mkdir()
    preferences = PREFERENCES | {"browser.download.dir": str(downloads)}
    lines = (
        f"user_pref({json.dumps(name)}, {json.dumps(value)});\n"
        for name, value in preferences.items()
    )
    (profile / "user.js").write_text("".join(lines))
    command = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile]
    environment = {
        "HOME": str(directory),
        "PATH": "/usr/bin:/bin",
        "MOZ_CRASHREPORTER_DISABLE": "1",
    }
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            port_file = profile / "MarionetteActivePort"
            port = wait_until(
                lambda: port_file.exists() and port_file.read_text(), STARTUP_TIMEOUT_SECONDS
            )
            with (
                socket.create_connection(("127.0.0.1", int(port))) as connection,
                connection.makefile("rwb") as stream,
            ):
                yield Firefox(stream, downloads)
        finally:
            process.terminate()
