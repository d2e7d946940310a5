import json

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxemb
from jaxemb.cli.main import app

LOOKS = ["warm", "bright", "clear", "cold", "brown", "late", "old", "long"]
SAME = [f"the mill was {look}" for look in LOOKS]
OLD = [f"bank {look}" for look in LOOKS] + SAME
NEW = [f"she went to the {look} banks" for look in LOOKS] + SAME + ["a boat"]


def test_many_words_in_one_pass(models):
    model, words = models("bert"), ["mill", ["bank", "banks"], "boat"]
    with pytest.warns(jaxemb.JaxembWarning, match="not used in both corpora: 'boat'"):
        bank, mill, boat = jaxemb.change(words, {"old": iter(OLD), "new": iter(NEW)}, model)
    old, new = model.embed_spans(OLD[:8], "bank"), model.embed_spans(NEW[:8], "banks")
    assert bank["word"] == "bank" and bank["uses"] == [8, 8]
    assert bank["apd"] == pytest.approx(cdist(old, new, "cosine").mean(), abs=1e-5)
    means = (
        (side / np.linalg.norm(side, axis=1)[:, None]).mean(axis=0)[None] for side in (old, new)
    )
    assert bank["prt"] == pytest.approx(cdist(*means, "cosine").item(), abs=1e-5)
    assert bank["p"] < 0.01 and mill["p"] == 1
    assert boat == {"word": "boat", "apd": None, "prt": None, "p": None, "uses": [0, 1]}


@pytest.mark.parametrize(
    ("words", "corpora", "message"),
    [("mill", [OLD], "two corpora"), ([], [OLD, NEW], "one word"), ("x", [OLD, NEW], "None of")],
)
def test_refusals(models, words, corpora, message):
    with pytest.raises(jaxemb.JaxembError, match=message):
        jaxemb.change(words, corpora, models("bert"))


def test_the_command(runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, lines in {"old": OLD, "new": NEW, "words": ["mill", "", "bank|banks"]}.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
    command = f"change words.txt --corpus old.txt --corpus new.txt -m {runs('bert')} --json"
    app([*command.split(), "--picture", "a.png"], standalone_mode=False)
    assert [row["word"] for row in json.loads(capsys.readouterr().out)] == ["bank", "mill"]
    assert (tmp_path / "a.png").exists()
