"""The HTML page, in a real browser with no network."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from safetensors.numpy import load_file, save_file

import layerdiff
from engines.plain_engine import Engine, thin, varied_calls
from engines.planted import FAULTS, ORCH_FAULTS
from layerdiff.finding import Finding, Report
from layerdiff.report.explanation import explain
from layerdiff.report.result import Result

CALLS = varied_calls(512)
MARKUP = "</script><img src=x><b>bold</b> &amp; %{x}"


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("LAYERDIFF_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Install Chromium, or name it in LAYERDIFF_TEST_CHROMIUM.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if the page complained or asked for anything else."""
    context, complaints = browser.new_context(offline=True, viewport={"width": 1400, "height": 900}), []

    def open_page(path, plots=True):
        page = context.new_page()
        page.on("console", lambda message: message.type in ("error", "warning") and complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: request.url != path.as_uri() and complaints.append(request.url))
        page.goto(path.as_uri())
        if plots:
            page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    context.close()
    assert not complaints


@pytest.fixture(scope="module")
def five_faults(tiny_model, tmp_path_factory):
    folder, path = tiny_model("qwen2"), tmp_path_factory.mktemp("page") / "five.html"
    dump = Engine(folder, faults=ORCH_FAULTS).run(CALLS)
    return layerdiff.check(dump, folder, report=path), path, dump


def cell(page, name):
    return page.locator(f'#map button[title^="{name} "]')


def lines(page, plot):
    return page.evaluate("id => Object.fromEntries(document.getElementById(id).data.map(t => [t.name, t.y]))", plot)


def test_a_click_shows_the_detail(visit, five_faults):
    report, path, dump = five_faults
    page = visit(path)
    expect(page.locator("h1")).to_contain_text("diverges")
    expect(page.locator(".finding")).to_have_count(len(report.findings))
    expect(page.locator(".finding dd").nth(1)).to_have_text(dict(explain(report.findings[0], report))["why"])
    expect(page.locator("#map button")).to_have_count(len(report.nodes))
    assert set(lines(page, "depth")) == {"noise", "not pinned", "pinned, agrees", "pinned, diverges"}

    cell(page, "layers.1.k_rope").click()
    expect(page.locator("#detail h2")).to_contain_text("layers.1.k_rope diverges")
    expect(page.locator("#numbers table")).to_have_count(5)
    detail, values = report.detail.nodes["layers.1.k_rope"], lines(page, "values")
    own = dump["layers.1.k_rope"][detail.position, detail.first_column :][: len(detail.engine)]
    np.testing.assert_allclose(values["engine"], own, rtol=0.01)
    np.testing.assert_allclose(values["cause"], own, rtol=0.01, atol=1e-4)
    assert not np.allclose(values["reference"], own, rtol=0.1)
    by_position = lines(page, "by_position")
    assert by_position["engine"][0] < 3 < 1000 < by_position["engine"][1]  # RoPE does nothing at position 0
    assert max(by_position["left by the cause"]) < 3

    cell(page, "layers.1.out").click()
    expect(page.locator("#detail h2")).to_have_text("layers.1.out agrees")
    expect(page.locator("#by_head")).to_be_hidden()
    assert set(lines(page, "values")) == {"engine", "reference"}


def test_the_keyboard_and_the_dark_scheme(visit, five_faults):
    page = visit(five_faults[1])
    cell(page, "layers.0.q").click()
    for key in ("ArrowRight", "ArrowDown", "End", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#detail h2")).to_contain_text("layers.2.k diverges")
    page.keyboard.press("Tab")
    assert not page.evaluate("document.activeElement.closest('#map')")

    line = page.locator("#values .js-line").last
    light = line.evaluate("line => line.style.stroke")
    page.emulate_media(color_scheme="dark")
    expect(line).not_to_have_css("stroke", light)


def test_text_stays_text(visit, five_faults, tmp_path):
    report = five_faults[0]
    marked = replace(
        report,
        findings=[replace(each, title=MARKUP, next_step=MARKUP) for each in report.findings],
        nodes=[replace(each, engine_name=MARKUP) for each in report.nodes],
        notes=[MARKUP, "\ud800\x1b"],
        model=MARKUP,
        detail=replace(report.detail, token_texts=[MARKUP] * len(report.tokens)),
    )
    marked.save(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    page.locator("#names summary").click()
    for place in (".finding h2", ".finding dl", "#detail dl", "#detail figcaption", "#names table"):
        expect(page.locator(place).first).to_contain_text(MARKUP)
    page.locator("#by_position .nsewdrag").hover(force=True)
    expect(page.locator("#by_position .hoverlayer")).to_contain_text(MARKUP)
    assert page.locator("img, b").count() == 0


def test_reports_with_no_replay(visit, tiny_model, cli, tmp_path):
    folder = tiny_model("qwen2")
    for name, faults in (("right", []), ("wrong", [FAULTS["rope_neighbours"]])):
        np.savez(tmp_path / f"{name}.npz", **Engine(folder, faults=faults).run([CALLS[0]]))
    assert cli("diff", tmp_path / "wrong.npz", tmp_path / "right.npz", "--report", tmp_path / "diff.html").status == 1
    page = visit(tmp_path / "diff.html")
    expect(page.locator("footer")).to_contain_text("layers.3.q_rope")
    assert "A against B" in lines(page, "depth")

    cli("show", tmp_path / "right.npz", "--report", tmp_path / "show.html")
    expect(visit(tmp_path / "show.html", plots=False).locator("footer")).to_contain_text("layers.3.q_rope")

    Result.of(Report("diverges", "", [Finding("BOS is missing", "file")])).save(tmp_path / "bare.html")
    expect(visit(tmp_path / "bare.html", plots=False).locator(".finding")).to_contain_text("BOS is missing")
    assert (tmp_path / "bare.html").stat().st_size < 50_000


def test_a_plain_check_measures_no_detail_and_still_makes_a_page(visit, tiny_model, tmp_path):
    folder = tiny_model("qwen2")
    report = layerdiff.check(thin(Engine(folder).run(CALLS), "logits"), folder, report=tmp_path / "report.json")
    assert report.detail is None
    report.save(tmp_path / "page.html")
    expect(visit(tmp_path / "page.html").locator("#detail")).to_contain_text("logits agrees")


def test_values_that_are_not_finite(visit, tiny_model, tmp_path):
    folder = tiny_model("qwen2")
    dump = thin(Engine(folder).run(CALLS), "no_scores")
    dump["layers.3.ffn_act"][5:, 3] = np.nan
    layerdiff.check(dump, folder, budget=0, report=tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    cell(page, "layers.3.ffn_act").click()
    expect(page.locator("#detail figcaption").first).to_contain_text("1 of the engine's are NaN")


def test_the_detail_points_at_the_faulty_head_and_shows_what_pinning_removes(tiny_model):
    folder = tiny_model("qwen2")
    dump = thin(Engine(folder, faults=[FAULTS["last_head_reads_first_kv_head"]]).run(CALLS), "no_scores")
    nodes = layerdiff.check(dump, folder, detail=True).detail.nodes
    assert [ratio > 3 for ratio in nodes["layers.2.attn"].by_head.engine] == [False, False, False, True]
    healthy = Engine(folder).run(CALLS)["logits"]
    errors = np.linalg.norm(dump["logits"] - healthy, axis=1) / np.linalg.norm(healthy, axis=1)
    assert nodes["logits"].unpinned_error == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert max(nodes["logits"].by_position.engine) < 3


def test_eighty_layers_stay_under_five_megabytes(visit, tiny_model, tmp_path):
    source = tiny_model("qwen2")
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": 80, "layer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = load_file(source / "model.safetensors")
    first = {name: values for name, values in weights.items() if ".layers.0." in name}
    weights |= {name.replace(".0.", f".{layer}."): first[name] for layer in range(4, 80) for name in first}
    save_file(weights, tmp_path / "model.safetensors")
    dump = Engine(tmp_path, faults=[FAULTS["rope_neighbours"]]).run(varied_calls(512, lengths=(40,)))
    layerdiff.check(dump, tmp_path, report=tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 5_000_000
    page = visit(tmp_path / "page.html")
    cell(page, "layers.79.q_rope").click()
    expect(page.locator("#detail h2")).to_contain_text("layers.79.q_rope diverges")
