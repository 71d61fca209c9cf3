import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tipray

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
NAMES = ["cat", 'hot "dog", grilled', "</script><b>épée", "=SUM(1)"]
UNUSUAL_IDS = ["007", "=1+1", "1234567890123456789", 'a,"b"', " padded ", "<img src=x>é"]


def make_logits(row_count, seed):
    """Return calibrated logits, and each row's true class."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(row_count, len(NAMES))) * 3
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.fixture(scope="session")
def monitor():
    logits, labels = make_logits(600, 0)
    return tipray.fit(validation=tipray.Outputs(logits, labels=labels, classes=NAMES))


@pytest.fixture
def case(tmp_path, monitor):
    """Return a stored run of 120 images whose top rows have unusual ids, and the true labels."""
    logits, truth = make_logits(120, 1)
    logits[: len(UNUSUAL_IDS)] *= np.linspace(1e-4, 1e-3, len(UNUSUAL_IDS))[:, None]
    ids = [*UNUSUAL_IDS, *(f"n{row}" for row in range(len(UNUSUAL_IDS), 120))]
    paths = [str(tmp_path / f"{row}.png") for row in range(120)]
    for row, path in enumerate(paths):
        Image.new("RGB", (8, 8), (row, 0, 0)).save(path)
    frame = pd.DataFrame({"id": ids, "logits": list(logits), "path": paths, "site": "north"})
    run = tipray.score(frame, monitor, method="gini", out=tmp_path / "run")
    return SimpleNamespace(run=run, truth=dict(zip(ids, truth.tolist(), strict=True)), paths=paths)


@pytest.fixture
def read_page_data():
    return lambda report: json.loads(re.search(r'/json">(.*?)</script>', report.html)[1])


@pytest.fixture(scope="session")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def page(browser):
    """Yield a page that must raise no error, obey its own policy and make no network request."""
    problems = []
    context = browser.new_context(offline=True)
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("console", lambda message: problems.append(message.text))
    local = ("file:", "data:", "blob:")
    context.on("request", lambda item: item.url.startswith(local) or problems.append(item.url))
    yield context.new_page()
    context.close()
    assert not problems
