"""The playground in headless Chromium, served with a key and under a prefix."""

import base64
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading

import pytest
import uvicorn
from PIL import Image
from starlette.applications import Starlette
from starlette.routing import Mount

from d3_decide.cli import main
from d3_decide.server import create_app

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

FLAGS = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
KEY = "playground-secret"
MARKUP = "\"'></textarea><img src=x class=injected><script class=injected></script>&amp;"
DROP = """([name, type, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name, {type}));
    document.getElementById("drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.fixture(scope="module")
def url(engine):
    app = Starlette(routes=[Mount("/tools/d3", create_app(engine, api_key=KEY))])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/tools/d3/"
        thread.start()
        yield address
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=[f"--{flag}" for flag in FLAGS.split()])


@pytest.fixture(params=[390, 1200])
def page(browser, url, request):
    with browser.new_context(viewport={"width": request.param, "height": 700}) as context:
        page = context.new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        page.fill("#key", KEY)
        yield page
        assert not errors
        assert all(request.startswith((url, "data:")) for request in requests)


def ask(page):
    """What the page sent and what came back."""
    with page.expect_response("**/v1/systemone") as reply:
        page.keyboard.press("Control+Enter")
    expect(page.locator("#status")).not_to_have_text("Asking…")
    return json.loads(reply.value.request.post_data), reply.value.json()


def fault_of(page, field):
    return page.locator(f"{field} + .fault:visible")


def drop_image(page, name, size=(64, 48)):
    png = io.BytesIO()
    Image.new("RGB", size, "teal").save(png, "PNG")
    page.evaluate(DROP, [name, "image/png", list(png.getvalue())])
    expect(page.locator("#images img")).to_have_attribute("alt", name)
    return png.getvalue()


def test_examples_are_answered_and_the_stand_in_is_named(page):
    expect(page.locator("#stand-in")).to_be_visible()
    for name, bars in [("Review", 3), ("Chart", 3), ("Support ticket", 5)]:
        page.get_by_role("button", name=name, exact=True).press("Enter")
        _, response = ask(page)
        expect(page.locator(".bar")).to_have_count(bars)
    route, yes = response["answers"]["route"], response["answers"]["receipt"]["noul"]
    shown = [float(text.rstrip("%")) / 100 for text in page.locator(".percent").all_text_contents()]
    assert shown == pytest.approx([*route["probabilities"].values(), yes, 1 - yes], abs=0.00051)
    expect(page.locator("#status")).to_contain_text(f"ms round trip · {response['usage']['input_tokens']} tokens")


def test_a_dropped_image_is_sent_until_removed(page):
    png = drop_image(page, "teal.png")
    request, with_image = ask(page)
    assert request["images"] == ["data:image/png;base64," + base64.b64encode(png).decode()]
    page.get_by_role("button", name="Remove teal.png").press("Enter")
    assert ask(page)[1]["usage"]["input_tokens"] < with_image["usage"]["input_tokens"]


def test_a_question_typed_by_keyboard_keeps_its_option_order(page):
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == "add":
            break
    page.keyboard.press("Enter")
    for text, tabs in [("", 1), ("C", 2), ("Which year?", 1), ("2024\n__proto__\n7: seven\n1999", 0)]:
        page.keyboard.type(text)
        for _ in range(tabs):
            page.keyboard.press("Tab")
    request, _ = ask(page)
    names = ["2024", "__proto__", "7", "1999"]
    assert list(request["questions"]["q3"]["criteria"]) == names
    expect(page.locator("article").last.locator(".name")).to_have_text(names)


def test_markup_stays_text_and_fits_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    text = MARKUP + "w" * 80
    drop_image(page, text)
    page.fill("#state", text)
    page.locator("[name=kind]").last.select_option("score")
    for box, name, options in zip(
        page.locator("fieldset").all(), [text, text + "2"], [f"{text}: {text}\nb", f"{text}\nb"], strict=True
    ):
        for field, value in {"name": name, "instructions": text, "options": options}.items():
            box.locator(f"[name={field}]").fill(value)
    assert ask(page)[0]["state"] == text
    expect(page.locator("h3")).to_have_text([text, text + "2"])
    expect(page.locator(".name")).to_have_text([text, "b", text, "b"])
    page.click("#copy-python")
    assert page.locator(".injected").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    page.locator("[name=options]").last.fill(f"{text}\n{text}")
    page.click("#ask")
    expect(fault_of(page, "[name=options]")).to_contain_text(text)
    assert page.locator(".injected").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_json_state_gets_the_librarys_answer_for_that_object(page, engine):
    page.fill("#state", typed := '{"b":1.0,\n "2":  12345678901234567890123, "1": ["é"]}')
    expect(page.locator("#state-kind")).to_have_text("State, read as JSON")
    sent, response = ask(page)
    expected = engine.system_one(json.loads(typed), sent["questions"])
    assert response["usage"] == expected["usage"]
    assert response["answers"]["receipt"]["noul"] == pytest.approx(expected["answers"]["receipt"]["noul"], abs=1e-6)
    page.fill("#state", "1.50")
    assert ask(page)[0]["state"] == "1.50"


def test_work_outlasts_a_reload_an_example_and_a_double_click_but_the_key_does_not(page):
    page.fill("#state", "My ticket")
    drop_image(page, "teal.png")
    page.locator("[name=discard]").first.dblclick()
    expect(page.locator("[name=name]")).to_have_value("receipt")
    page.reload()
    expect(page.locator("#state")).to_have_value("My ticket")
    expect(page.locator("#key")).to_have_value("")
    assert KEY not in page.evaluate("JSON.stringify([{...sessionStorage}, {...localStorage}])")
    page.get_by_role("button", name="Review").click()
    page.fill("#state", "Typed over the example")
    page.reload()
    page.click("#undo")
    expect(page.locator("#state")).to_have_value("My ticket")
    expect(page.locator("#images img")).to_have_attribute("src", re.compile("^data:image/png"))
    page.click("#redo")
    expect(page.locator("#state")).to_have_value("Typed over the example")
    for _ in range(2):
        page.click("#undo")
    expect(page.locator("fieldset")).to_have_count(2)


def test_an_image_too_large_to_keep_is_named_and_the_text_is_kept(page):
    Image.effect_noise((2400, 2400), 90).save(png := io.BytesIO(), "PNG")
    page.set_input_files("#files", {"name": "big.png", "mimeType": "image/png", "buffer": png.getvalue()})
    expect(page.locator("#unkept")).to_contain_text("too large to keep")
    page.fill("#state", "My ticket")
    page.reload()
    expect(page.locator("#image-fault")).to_contain_text("big.png was too large")
    expect(page.locator("#state")).to_have_value("My ticket")


def test_answers_and_code_are_marked_stale_while_the_form_differs(page):
    page.context.grant_permissions(["clipboard-write"])
    page.fill("#state", "Asked")
    ask(page)
    page.click("#copy-curl")
    expect(page.locator("#copied")).to_have_text("Copied.")
    page.fill("#state", "Edited")
    expect(page.locator("#answers.stale, #code.stale, #stale:visible")).to_have_count(3)
    expect(page.locator("#copied")).to_contain_text("has changed")
    page.fill("#state", "Asked")
    expect(page.locator(".stale, #stale:visible")).to_have_count(0)


def test_a_stopped_server_and_a_slow_one(page):
    page.route("**/v1/systemone", lambda route: route.abort(), times=1)
    page.click("#ask")
    expect(page.locator("#error")).to_contain_text("cannot be reached")
    expect(page.locator("#error")).to_be_in_viewport()
    held = []
    page.route("**/v1/systemone", lambda route: held.append(route))
    page.click("#ask")
    expect(page.locator("#elapsed")).to_have_text(re.compile(r"\d+ s"))
    expect(page.locator("#cancel")).to_be_in_viewport()
    with page.expect_event("requestfailed"):
        page.click("#cancel")
    expect(page.locator("#status")).to_have_text("Cancelled.")
    held[0].abort()


def test_a_401_reveals_the_key_field(page):
    page.route("**/health", lambda route: route.fulfill(json={"model": "m", "authentication": False}))
    page.reload()
    expect(page.locator("#model")).to_have_text("m")
    expect(page.locator("#key")).to_be_hidden()
    ask(page)
    expect(fault_of(page, "#key")).to_have_text("This server needs its key.")
    page.fill("#key", "wrong ключ")
    ask(page)
    expect(fault_of(page, "#key")).to_be_in_viewport()


def test_a_false_image_is_refused_by_name_and_a_click_removes_none(page):
    page.evaluate(DROP, ["notes.png", "image/png", [65]])
    expect(page.locator("#image-fault")).to_contain_text("notes.png is not a PNG")
    drop_image(page, "thread.png", (1000, 2))
    page.click("#images img")
    ask(page)
    expect(page.locator("#image-fault")).to_contain_text("thread.png: ")


@pytest.mark.parametrize(
    ("field", "typed", "message"),
    [
        ("[name=instructions] >> nth=1", " ", "Write the question"),
        ("[name=options] >> nth=0", "billing, technical", "each on a line of its own"),
        ("[name=options] >> nth=0", "a\na: again", "Two options are named “a”."),
        ("[name=name] >> nth=1", "route", "Two questions are named “route”."),
    ],
)
def test_a_mistake_is_shown_beside_its_field_and_nothing_is_asked(page, field, typed, message):
    page.fill(field, typed)
    page.click("#ask")
    expect(page.locator(field)).to_be_focused()
    expect(fault_of(page, ":focus")).to_contain_text(message)
    expect(fault_of(page, ":focus")).to_be_in_viewport()
    expect(page.locator("#status")).to_have_text("Nothing asked yet.")


def test_an_overlong_state_is_blamed_until_it_is_edited(page):
    page.fill("#state", "x " * 40_000)
    ask(page)
    expect(page.locator("[aria-invalid]")).to_have_id("state")
    page.fill("#state", "x")
    expect(page.locator("[aria-invalid]")).to_have_count(0)


def test_nothing_is_cut_or_wrapped_and_levels_keep_their_own_numbers(page):
    page.locator("[name=kind]").first.select_option("score")
    page.locator("[name=options]").first.fill("1\n2\n3\n4\n5")
    page.locator("[name=instructions]").first.fill("How many stars does this customer seem to give to us? " * 3)
    score = ask(page)[1]["answers"]["route"]["score"]
    expect(page.locator("article").first).to_contain_text(f"{score + 1:.2f} on average, from 1 to 5")
    expect(page.locator("article").first).to_be_in_viewport()
    assert page.locator("[name=instructions]").first.evaluate("box => box.scrollHeight <= box.clientHeight + 1")
    assert page.locator("select").last.evaluate(
        "menu => { const had = menu.offsetWidth; menu.style.cssText = 'width: max-content; max-width: none';"
        " return had >= menu.offsetWidth; }"
    )
    assert page.locator(".top .percent").first.evaluate(
        "cell => { const had = cell.offsetHeight; cell.textContent = '100.0%';"
        " return had === cell.offsetHeight && cell.scrollWidth <= cell.clientWidth; }"
    )


def test_the_evaluation_report_shows_every_cell_the_wording_and_its_file(page, tiny_folder, tmp_path):
    lines = [f"A message that is long enough to need some room {n},{'yes' if n % 2 else 'no'}" for n in range(8)]
    (rows := tmp_path / "rows.csv").write_text("\n".join(["text,late", *lines]), encoding="utf-8")
    options = ["--noul", "late=Is it late?", "--label", "late", "--report", str(report := tmp_path / "r.html")]
    assert main(["eval", str(rows), "--model-dir", str(tiny_folder), *options]) == 0
    (shown := page.context.new_page()).set_content(report.read_text(encoding="utf-8"))
    for words in ("late yes/no", "Is it late?", f"Lines are those of {rows}"):
        expect(shown.locator("body")).to_contain_text(words)
    edges = shown.locator("td").evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().right)")
    assert 0 < min(edges) <= max(edges) <= page.viewport_size["width"]


@pytest.mark.parametrize(("language", "command"), [("python", [sys.executable, "-"]), ("curl", ["sh"])])
@pytest.mark.parametrize("as_json", [False, True])
def test_copied_code_gets_the_same_answers_and_holds_no_key(page, language, command, as_json):
    if language == "curl" and not (shutil.which("sh") and shutil.which("curl")):
        pytest.skip("needs sh and curl")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.fill("#state", 'it\'s """ $(echo a) `echo b` $HOME \\n\nJSON\n\x1b\x7f é 😀 \\')
    if as_json:
        page.fill(
            "#state", json.dumps({"9": page.input_value("#state"), "1": [None, 1.0]}, ensure_ascii=False, indent="\t")
        )
    page.locator("[name=options]").first.fill("9: null\n1\n'$0'")
    _, response = ask(page)
    page.click(f"#copy-{language}")
    expect(page.locator("#copied")).to_have_text("Copied.")
    code = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in code
    assert code.replace("\n", "").isprintable()
    environment = {**os.environ, "DECISION_API_KEY": KEY, "no_proxy": "127.0.0.1"}
    run = subprocess.run(command, input=code.encode(), env=environment, capture_output=True, check=True, timeout=60)
    copied = json.loads(run.stdout)
    assert copied["usage"] == response["usage"]
    expected = response["answers"]["route"]["probabilities"]
    assert copied["answers"]["route"]["probabilities"] == pytest.approx(expected, abs=1e-5)
