"""The page in Firefox. The other browser tests use Chromium."""

import shutil
from pathlib import Path

import pytest

from tests.support.firefox import start_firefox, wait_until


def test_labelling_zoom_reload_and_save_work_in_firefox(case, tmp_path):
    if not (executable := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs Firefox on the PATH")
    top_rows = case.run.ranking(5).to_pylist()
    answers = "[...document.querySelectorAll('#cards .answer')].slice(0, 6).map(a => a.textContent)"
    with start_firefox(executable, tmp_path) as firefox:
        firefox.send_command("Navigate", url=Path(case.run.report().path).as_uri())
        firefox.click("nav a[href='#suspects']")
        firefox.press_keys("Enter", "3", "Enter", *"epe", "Enter", "0", "Control+z", "-")
        firefox.press_keys("ArrowLeft", "x", "Backspace", "Backspace", "Control+z", "Escape", "+")
        zoomed = "document.querySelector('#zoom[open] img[src^=\"./\"]')?.naturalWidth"
        assert wait_until(lambda: firefox.evaluate(zoomed)) == 8
        firefox.click("#close-zoom")
        firefox.click("#cards .card:nth-child(5)")
        firefox.click("#choices button:nth-child(4)", count=2)
        before = firefox.evaluate(answers)
        assert before[5] == "no label"
        firefox.send_command("Refresh")
        assert firefox.evaluate(answers) == before
        firefox.press_keys("Control+s")
        [file] = wait_until(
            lambda: [
                file for file in firefox.download_directory.glob("*.csv") if file.stat().st_size
            ]
        )
    case.run.add_labels(file)
    labels = dict(zip(*case.run.labels().select(["id", "label"]).to_pydict().values(), strict=True))
    expected = [top_rows[0]["prediction"], 3, 2, -1, 1]
    assert labels == {row["id"]: label for row, label in zip(top_rows, expected, strict=True)}
