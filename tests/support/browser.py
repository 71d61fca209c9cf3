"""Steps on a report in a Playwright page."""

from pathlib import Path


def open_report(page, run, tab, **options):
    page.goto("about:blank")  # going to the same URL would not load the new file
    page.goto(Path(run.report(**options).path).as_uri())
    page.click(f"nav a[href='#{tab}']")


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_answers(page, count):
    return page.locator("#cards .answer").all_text_contents()[:count]


def save_labels(page):
    with page.expect_download() as download:
        press_keys(page, "Control+s")
    return str(download.value.path())


def get_run_labels(run):
    return dict(zip(*run.labels().select(["id", "label"]).to_pydict().values(), strict=True))
