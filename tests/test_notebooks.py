"""What the notebooks store. `pytest --nbmake notebooks` runs them."""

import importlib.metadata
import json
import re

import pytest

from tests.tiny import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind):
    return [c for c in json.loads(path.read_text("utf-8"))["cells"] if c["cell_type"] == kind]


def sources(path, kind):
    return ["".join(cell["source"]) for cell in cells(path, kind)]


def outputs(path):
    return [output for cell in cells(path, "code") for output in cell["outputs"]]


def set_up(monkeypatch, installed, source=None, pip_works=True):
    """Run the set-up cells where just these packages are installed. Gives what pip was asked."""
    asked = []

    def pip(requirement):
        asked.append(requirement)
        if pip_works:
            installed.add("jaxemb")

    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: installed & {name})
    monkeypatch.chdir(ROOT / "notebooks")
    setting, install = sources(NOTEBOOKS[0], "code")[:2]
    exec(f"SOURCE = {source!r}" if source else setting, names := {"pip": pip})
    exec(install.replace('%pip install --quiet "{requirement}"', "pip(requirement)"), names)
    return asked


def test_set_up_installs_the_clone_only_if_jaxemb_is_missing(monkeypatch):
    assert set_up(monkeypatch, {"jaxemb"}) == []
    assert set_up(monkeypatch, set()) == [f"jaxemb[analysis] @ {ROOT.resolve().as_uri()}"]


def test_set_up_takes_an_address_and_keeps_the_accelerator(monkeypatch):
    address = "git+https://example.org/jaxemb"
    assert set_up(monkeypatch, {"libtpu"}, address) == [f"jaxemb[analysis,tpu] @ {address}"]


def test_set_up_names_the_setting_when_pip_fails(monkeypatch):
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        set_up(monkeypatch, set(), pip_works=False)


@each_notebook
def test_it_asks_a_question_and_has_the_same_set_up(path):
    title, advice = sources(path, "markdown")[:2]
    assert re.match(r"# .*\?\n", title)
    assert "Change runtime type" in advice
    assert sources(path, "code")[:2] == sources(NOTEBOOKS[0], "code")[:2]


@each_notebook
def test_it_stores_one_whole_run_on_real_data_with_a_plot(path):
    counts = [cell["execution_count"] for cell in cells(path, "code")]
    assert counts == list(range(1, len(counts) + 1))
    printed = "".join("".join(output.get("text", "")) for output in outputs(path))
    assert "Data: " in printed
    assert "download failed" not in printed
    assert any("image/png" in output.get("data", {}) for output in outputs(path))
    assert path.stat().st_size < 300_000


@each_notebook
def test_it_stores_no_error_warning_or_path(path):
    for output in outputs(path):
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"
        shown = {kind: v for kind, v in output.get("data", {}).items() if kind != "image/png"}
        text = json.dumps([output.get("text"), shown])
        assert not re.search(r"/(tmp|home|root|opt|usr|var|Users|content)/|Warning|widget", text)
