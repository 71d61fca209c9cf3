"""The page in headless Chromium, used as a person would use it."""

import numpy as np
import pandas as pd
import pytest

import tipray
from tests.support.browser import get_answers, get_run_labels, open_report, press_keys, save_labels


def test_label_by_keyboard_reload_save_and_import(page, case):
    head = case.run.ranking(7).to_pylist()
    runner_up = int(np.argsort(case.run.pool.take(np.array([head[1]["row"]])).logits[0])[-2])
    open_report(page, case.run, "suspects")
    press_keys(page, "Enter", "Space", "3", "-", *"epe", "Enter", "0", "Control+z", "1")
    press_keys(page, "0", "ArrowLeft", "Backspace")
    before = get_answers(page, 7)
    assert before[3] == "→ no class fits"
    assert before[6] == "no label"

    page.reload()
    assert get_answers(page, 7) == before
    assert page.text_content("#save") == "Save labels (6 new)"
    assert page.text_content("#details dd") == head[6]["id"]
    assert page.locator("#cards img").first.evaluate("image => image.naturalWidth") == 8

    case.run.add_labels(save_labels(page))
    expected = [head[0]["prediction"], runner_up, 3, -1, 2, 1]
    assert get_run_labels(case.run) == {
        row["id"]: item for row, item in zip(head, expected, strict=False)
    }
    assert "tipray label" in page.inner_text("#saved")


def test_a_sample_is_labelled_blind_and_gives_an_interval(page, case):
    drawn = case.run.select(12, goal="accuracy")
    open_report(page, case.run, "sample")
    assert "predicted" not in page.inner_text("#gallery-page")
    press_keys(page, "Enter", "Space", *(str(case.truth[item]) for item in drawn))
    assert page.text_content("[data-progress=sample]") == "12 / 12"
    case.run.add_labels(save_labels(page))
    assert get_run_labels(case.run) == {item: case.truth[item] for item in drawn}
    assert not case.run.estimate().is_guess


def test_a_label_kept_in_the_browser_never_undoes_a_later_correction(page, case):
    first, second = case.run.ranking(2).to_pylist()
    open_report(page, case.run, "suspects")
    press_keys(page, "Enter")
    case.run.add_labels(save_labels(page))
    case.run.add_labels([first["id"]], ["none"])
    open_report(page, case.run, "suspects")
    press_keys(page, "2")
    case.run.add_labels(save_labels(page))
    assert get_run_labels(case.run) == {first["id"]: -1, second["id"]: 2}


def test_many_classes_no_images_and_long_integer_ids(page, tmp_path):
    logits = np.random.default_rng(0).normal(size=(3, 300))
    ids = 9_223_372_036_854_775_800 + np.arange(3)
    run = tipray.score(tipray.Outputs(logits, ids=ids), method="msp", out=tmp_path / "run")
    open_report(page, run, "suspects")
    press_keys(page, *"27", "Enter", *"27", "ArrowDown", "Enter", *"zz", "Enter", "Escape")
    run.add_labels(save_labels(page))
    assert get_run_labels(run) == dict(
        zip(run.ranking(2)["id"].to_pylist(), [27, 270], strict=True)
    )


def test_it_works_in_a_notebooks_frame(page, case, tmp_path):
    (tmp_path / "notebook.html").write_text(case.run.report()._repr_html_(), "utf-8-sig")
    page.goto((tmp_path / "notebook.html").as_uri())
    frame = page.frame_locator("iframe")
    frame.locator("#preview .card").nth(2).click()
    press_keys(page, "-")
    assert frame.locator("#cards .answer").nth(2).text_content() == "→ no class fits"


def test_enter_after_a_digit_does_not_label_the_next_card(page, case):
    open_report(page, case.run, "suspects")
    press_keys(page, "3", "Enter", "-", "Enter")
    assert get_answers(page, 3)[1:] == ["→ no class fits", "no label"]
    assert "needs no Enter" in page.inner_text("#hint")
    press_keys(page, "Enter")
    assert get_answers(page, 3)[2].startswith("✓")


def test_double_click_labels_one_card_and_mouse_can_undo_and_clear(page, case):
    open_report(page, case.run, "suspects")
    page.dblclick("#choices button:last-child")
    assert get_answers(page, 2) == ["→ no class fits", "no label"]
    page.click("#cards .card")
    page.click("#clear")
    assert get_answers(page, 1) == ["no label"]
    page.click("#undo")
    assert get_answers(page, 1) == ["→ no class fits"]
    press_keys(page, "Enter")  # goes to the gallery, and not to the button
    assert get_answers(page, 1)[0].startswith("✓")


def test_editing_keys_in_the_search_box_change_no_label(page, case):
    open_report(page, case.run, "suspects")
    press_keys(page, "-", "-", "ArrowLeft", "c", "Backspace", "Backspace", "Delete", "Enter")
    press_keys(page, "c", "Control+z", "Control+z", "Control+z")
    assert get_answers(page, 3) == ["→ no class fits", "→ no class fits", "no label"]


def test_search_records_only_an_unambiguous_class(page, tmp_path):
    names = [
        "tiger shark, Galeocerdo",
        "tiger, Panthera tigris",
        "crane",
        "limpkin",
        "cradle",
        "crane",
        "None",
    ]
    logits = np.random.default_rng(0).normal(size=(9, len(names)))
    run = tipray.score(tipray.Outputs(logits, classes=names), out=tmp_path / "run")
    open_report(page, run, "suspects")
    press_keys(page, *"tiger", "Enter", *"crane", "Enter")
    assert page.locator("#choices button").all_inner_texts() == [
        "crane (#2, next to tiger and limpkin)",
        "crane (#5, next to cradle and None)",
    ]
    press_keys(page, "ArrowDown", "ArrowDown", "Enter", *"none", "Enter", "-")
    press_keys(page, *"tig", "Enter", "Escape")
    run.add_labels(save_labels(page))
    assert get_run_labels(run) == dict(
        zip(run.ranking(4)["id"].to_pylist(), [1, 5, 6, -1], strict=True)
    )


def test_end_of_batch_is_announced_and_takes_no_more_keys(page, case):
    open_report(page, case.run, "suspects", suspects=3)
    press_keys(page, "-", "ArrowRight", "-", "1", "Enter", "Enter", "Backspace")
    assert get_answers(page, 3) == ["→ no class fits", "no label", "→ no class fits"]
    assert "No label yet: 1 input." in page.inner_text("#batch-end")
    page.click("#first-unlabelled")
    press_keys(page, "-", "-")
    assert "all 3 inputs labelled" in page.inner_text("#batch-end")


def test_zoom_loads_the_original_and_keys_work_after_opening_it(page, case):
    open_report(page, case.run, "suspects")
    page.click("#large img")
    page.wait_for_selector("#zoom img[src$='.png']")
    assert (
        page.locator("#zoom img").evaluate("image => image.decode().then(() => image.width)") > 600
    )
    press_keys(page, "1", "Escape")
    with page.expect_popup() as popup:
        page.click("#details a")
    popup.value.close()
    press_keys(page, "-")
    assert get_answers(page, 2) == ["→ no class fits", "no label"]


@pytest.fixture
def camera_run(monitor, tmp_path):
    """A run of 2,000 texts, of which those from cam3/ are the least certain."""
    rng = np.random.default_rng(0)
    cameras = np.arange(2000) % 8
    logits = rng.normal(size=(2000, 4)) * np.where(cameras == 3, 0.5, 4)[:, None]
    ids = [f"cam{camera}/{row}" for row, camera in enumerate(cameras)]
    frame = pd.DataFrame(
        {"id": ids, "logits": list(logits), "text": [f"<b>from {row_id}" for row_id in ids]}
    )
    return tipray.score(frame, monitor, out=tmp_path / "run")


def test_every_class_confusion_and_slice_links_to_a_filtered_gallery(page, camera_run):
    open_report(page, camera_run, "overview", suspects=5)

    def follow_link(selector):
        page.click("nav a[href='#overview']")
        text = page.inner_text(selector)
        page.click(selector)
        assert "Sorted" in page.inner_text("#view-title")
        return text, page.locator("#cards .card").all_text_contents()

    description, cards = follow_link("#slices a")
    assert description.startswith("under cam3/")
    assert len(cards) >= 24
    assert all(card.startswith("<b>from cam3/") for card in cards)
    name, cards = follow_link("#classes a")
    assert len(cards) >= 12
    assert all(f"predicted{name}suggested" in card for card in cards)
    pair, cards = follow_link("#confusions a")
    assert len(cards) >= 12
    assert all("predicted{}suggested{}".format(*pair.split(" → ")) in card for card in cards)
    page.select_option("#filter", "class-0")
    press_keys(page, "Enter")
    assert get_answers(page, 1) == ["✓ cat"]


def test_all_errors_found_can_be_paged_through_on_a_phone(page, camera_run):
    ids = camera_run.ranking(450)["id"].to_pylist()
    camera_run.add_labels(ids, ["none"] * 450)
    page.set_viewport_size({"width": 375, "height": 667})
    open_report(page, camera_run, "overview")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.click("nav a[href='#found']")
    page.click("#next-page")
    page.click("#next-page")
    assert page.inner_text("#page-range") == "401 to 450 of 450"
    assert page.inner_text("#details dd") == ids[400]
    page.click("#choices button[title=cat]")
    camera_run.add_labels(save_labels(page))
    assert get_run_labels(camera_run)[ids[400]] == 0
