"""The web page, in headless Chromium."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect

import meanflow_serve
from helpers import PIXEL_MODEL_CONFIG, EngineControl, wait_until
from meanflow_serve.checkpoints.families.family import get_default_class_names
from meanflow_serve.checkpoints.native import ModelConfig
from meanflow_serve.errors import InvalidInput
from meanflow_serve.export.exporter import export
from meanflow_serve.export.options import ExportOptions
from meanflow_serve.export.publish import roll_back_export
from meanflow_serve.protocol.fidelity import compute_min_psnr
from meanflow_serve.protocol.inputs import resolve_class_id
from support.harness import decode_image, find_free_ports, make_random_checkpoint, run_server

API_KEY = "open-sesame"
MARKUP_CLASS_NAME = "<img src=x> it's $(not) `run`"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory):
    directory = shutil.copytree(repository, tmp_path_factory.mktemp("page") / "repository")
    make_random_checkpoint(
        ModelConfig(PIXEL_MODEL_CONFIG.architecture, ("plain", MARKUP_CLASS_NAME))
    ).save(directory.parent / "a.pt")
    options = ExportOptions("second", "onnx", device="cpu", max_batch=2)
    export(meanflow_serve.load(directory.parent / "a.pt"), directory, options)
    with run_server(directory, "--api-key", API_KEY) as server:
        yield server


@pytest.fixture
def page(browser, server):
    """The page in a phone-sized viewport, with the API key entered by keyboard."""
    context = browser.new_context(viewport={"width": 360, "height": 700})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    page, urls, errors = context.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_have_text("This server requires an API key.")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The API key is invalid.")
    page.keyboard.press("Control+A")
    page.keyboard.type(f"{API_KEY}\n")
    expect(page.get_by_label("Search classes")).to_be_focused()
    yield page
    assert not errors and all(url.startswith(server.url) for url in urls)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    context.close()


def test_keyboard_navigation_downloads_image_and_copies_curl_command(page, generator, tmp_path):
    page.keyboard.type("CAFE\n")
    expect(page.locator("#grid img")).to_have_count(12)
    expect(page.locator("#grid button").nth(1)).to_contain_text(" ms")
    for key in ["Tab"] * 6 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_role("dialog", name="café, seed 1")).to_be_visible()
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    curl_command = page.evaluate("navigator.clipboard.readText()")
    assert API_KEY not in curl_command
    environment = os.environ | {"MEANFLOW_API_KEY": API_KEY}
    subprocess.run(curl_command, shell=True, cwd=tmp_path, env=environment, check=True)
    for path in (download.value.path(), tmp_path / download.value.suggested_filename):
        assert (
            compute_min_psnr(decode_image(path.read_bytes())[None], generator.images([5], [1]))
            >= 40
        )


def test_model_selector_works_and_class_names_are_escaped(page):
    page.get_by_label("Model").select_option("second")
    page.get_by_label("Search classes").fill("img")
    expect(page.locator("#class option")).to_have_text([f"{MARKUP_CLASS_NAME} (1)"])
    page.get_by_role("button", name="Generate").click()
    page.locator("#grid button").first.click()
    expect(page.locator("#title")).to_have_text(f"{MARKUP_CLASS_NAME}, seed 0")
    assert page.locator("img[src=x]").count() == 0


def test_page_displays_search_and_network_errors(page):
    page.keyboard.type("unicorn\n")
    expect(page.get_by_role("alert")).to_have_text("No class matches “unicorn”.")
    page.get_by_label("Search classes").fill("")
    page.context.set_offline(True)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached. Retrying…")
    page.context.set_offline(False)
    expect(page.locator("#grid img")).to_have_count(12)
    expect(page.locator("#error")).to_be_empty()


def test_search_ranks_api_match_first(page, demo_generator):
    def get_top_matches(names, texts):
        script = """async ([names, texts]) => {
            const { search } = (await import("./search.js")).indexClasses(names);
            return texts.map((text) => search(text)[0]);
        }"""
        return page.evaluate(script, [list(names), list(texts)])

    for names in (
        get_default_class_names(1000),
        ("Straße", "STRASSE 2", "a_b", "a  b c", "cafe", "café"),
        ("1", "2", "0"),
    ):
        expected = {}
        for text in (variant for name in names for variant in (name, *name.upper().split(","))):
            with suppress(InvalidInput):  # the name is ambiguous
                expected[text] = resolve_class_id(text, names)
        assert get_top_matches(names, expected) == list(expected.values())
    assert get_top_matches(
        demo_generator.class_names, ["tshirt", "boots", "sneakers", "dresses", "7"]
    ) == [
        0,
        9,
        7,
        3,
        7,
    ]


def get_grid_text(page):
    return [
        page.locator("#grid-title").inner_text(),
        *page.locator("#grid img").evaluate_all("x => x.map(i => i.alt)"),
    ]


def test_url_reproduces_grid_and_omits_api_key(page):
    grids = []
    for model, text, seed in (("meanflow", "sea lion", "7"), ("second", "plain", "3")):
        page.get_by_label("Model").select_option(model)
        expect(page.locator("#grid img")).to_have_count(0)
        for label, value in (("Search classes", text), ("First seed", seed), ("Images", "2")):
            page.get_by_label(label).first.fill(value)
        page.keyboard.press("Enter")
        expect(page.locator("#grid img")).to_have_count(2)
        grids.append(get_grid_text(page))
    assert grids[0][1:] == ["Sea Lion, seed 7", "Sea Lion, seed 8"] and "by second" in grids[1][0]
    assert page.url.endswith("?model=second&class=0&class_name=plain&seed=3&count=2")

    page.reload()
    page.get_by_label("API key").fill(API_KEY)
    page.keyboard.press("Enter")
    wait_until(lambda: get_grid_text(page) == grids[1])
    page.go_back()
    page.go_back()
    wait_until(lambda: get_grid_text(page) == grids[0])
    expect(page.get_by_label("Model")).to_have_value("meanflow")


def test_model_selected_while_offline_is_used_after_reconnect(page):
    page.keyboard.press("Enter")
    expect(page.locator("#grid img")).to_have_count(12)
    page.context.set_offline(True)
    page.get_by_label("Model").select_option("second")
    expect(page.locator("#grid img")).to_have_count(0)
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect(page.locator("#grid img")).to_have_count(12)
    expect(page.locator("#grid-title")).to_contain_text("plain, generated by second")


def test_page_recovers_from_live_update_restart_and_model_rename(browser, repository, tmp_path):
    directory = shutil.copytree(repository, tmp_path / "repository")
    make_random_checkpoint(ModelConfig(PIXEL_MODEL_CONFIG.architecture, ("café", "new"))).save(
        tmp_path / "a.pt"
    )
    two_class_generator, ports = meanflow_serve.load(tmp_path / "a.pt"), find_free_ports(2)
    options = ExportOptions(engine="onnx", device="cpu", max_batch=2)
    page = browser.new_page()
    alert = page.locator("#error")
    grid_title = page.locator("#grid-title")
    images = page.locator("#grid img")
    with run_server(directory, ports=ports) as server:
        page.goto(f"{server.url}/?class=5&count=3")
        expect(images).to_have_count(3)
        old_title = grid_title.inner_text()
        new_fingerprint = export(two_class_generator, directory, options).manifest.info.fingerprint
        expect(page.locator("#model-info")).to_contain_text(new_fingerprint)
        expect(page.locator("#grid-title.replaced")).to_have_text(old_title)
        page.get_by_role("button", name="Generate").click()
        expect(grid_title).to_have_text(
            f"café, generated by meanflow with the fingerprint {new_fingerprint}"
        )
        expect(images).to_have_count(3)

        roll_back_export(directory, "meanflow")  # generate before the page polls again
        wait_until(lambda: new_fingerprint not in httpx.get(f"{server.url}/info").text)
        page.get_by_role("button", name="Generate").click()
        expect(grid_title).to_have_text(old_title)
        expect(images).to_have_count(3)

        server.find_triton_process("tritonserver").kill()
        page.reload()
        expect(alert).to_have_text("The server is not ready. Retrying…")
        expect(images).to_have_count(3, timeout=60_000)

        server.process.send_signal(signal.SIGSTOP)
        page.get_by_role("button", name="Generate").click()
        try:
            expect(alert).to_have_text("The server has not responded yet. Waiting…")
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(images).to_have_count(3)
        expect(alert).to_be_empty()

    export(two_class_generator, tmp_path / "other", replace(options, name="renamed"))
    expect(alert).to_contain_text("cannot be reached")
    with run_server(tmp_path / "other", ports=ports):
        expect(alert).to_have_text("This server has no model meanflow. Showing renamed.")
        page.get_by_role("button", name="Generate").click()
        expect(grid_title).to_contain_text("café, generated by renamed")
        expect(images).to_have_count(3)
    page.close()


def test_class_selection_survives_renumbering_by_live_update(
    browser, tmp_path, few_validation_samples
):
    def export_classes(*names):
        make_random_checkpoint(ModelConfig(PIXEL_MODEL_CONFIG.architecture, names)).save(
            tmp_path / "a.pt"
        )
        options = ExportOptions(engine="onnx", device="cpu", max_batch=1)
        model = export(meanflow_serve.load(tmp_path / "a.pt"), tmp_path / "models", options)
        return model.manifest.info.fingerprint

    export_classes("crane", "owl", "crane")
    page = browser.new_page()
    class_select, tiles = page.locator("#class"), page.locator("#grid button:enabled")
    with run_server(tmp_path / "models") as server:
        page.goto(f"{server.url}/?class=OWL&count=1")
        expect(page.locator("#grid-title")).to_contain_text("owl")
        owl_link = page.url
        class_select.select_option("2")
        page.get_by_role("button", name="Generate").click()
        tiles.click()
        crane_link = page.url
        expect(page.locator("#model-info")).to_contain_text(
            export_classes("crane", "emu", "crane", "owl")
        )
        expect(class_select).to_have_value("2")
        expect(page.get_by_role("dialog")).to_contain_text("The model has been replaced")
        expect(page.locator("#curl")).to_be_hidden()

        page.go_back()
        expect(page.get_by_role("dialog")).to_be_hidden()
        expect(class_select).to_have_value("3")
        expect(page.locator("#grid-title")).to_contain_text("owl")

        export_classes("emu", "crane")
        expect(page.get_by_role("alert")).to_contain_text("It has no class owl")
        page.goto(owl_link)
        expect(page.get_by_role("alert")).to_have_text("meanflow has no class owl.")
        expect(tiles).to_have_count(0)
        page.goto(crane_link)
        expect(page.locator("#grid-title")).to_contain_text("crane")
        expect(class_select).to_have_value("1")
    page.close()


def test_class_list_resets_when_model_changes(page):
    page.get_by_label("Search classes").fill("lion")
    page.context.set_offline(True)
    page.get_by_label("Model").select_option("second")
    expect(page.locator("#class option")).to_have_text(["Loading…"])
    page.context.set_offline(False)
    expect(page.locator("#class option")).to_have_text(["plain (0)", f"{MARKUP_CLASS_NAME} (1)"])


def test_reentering_api_key_preserves_form_values(page):
    page.get_by_label("Search classes").fill("lion")
    page.get_by_label("First seed").fill("4294967290")
    assert page.locator("#seed").evaluate("x => x.scrollWidth <= x.clientWidth")
    page.locator("#key").evaluate("x => x.value = 'expired'")
    page.keyboard.press("Enter")
    page.get_by_label("API key").fill(API_KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#grid img")).to_have_count(6)
    assert get_grid_text(page)[1] == "Sea Lion, seed 4294967290"
    expect(page.get_by_label("API key")).to_be_hidden()


def test_error_message_clears_after_recovery(page):
    page.route("**/info?*", lambda route: route.fulfill(status=404))
    expect(page.get_by_role("alert")).to_have_text("The server responded with status 404.")
    page.unroute("**/info?*")
    expect(page.locator("#error")).to_be_empty()
    page.keyboard.type("unicorn\n")
    expect(page.get_by_role("alert")).to_contain_text("No class matches")
    page.get_by_label("Search classes").fill("cat")
    expect(page.locator("#error")).to_be_empty()


def test_page_retries_after_429(browser, repository, tmp_path):
    page, engine_control = browser.new_page(), EngineControl(tmp_path)
    with engine_control.run_server(repository, "--max-queue", 2) as server:
        with engine_control.block_engine():
            page.goto(f"{server.url}/?class=0&count=6")
            expect(page.locator("#error")).to_have_text("The server is busy. Retrying…")
        expect(page.locator("#grid img")).to_have_count(6)
        expect(page.locator("#error")).to_be_empty()
    page.close()
