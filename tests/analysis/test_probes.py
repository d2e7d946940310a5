import numpy as np
import pandas
import pytest

import jaxemb
from jaxemb.formats.readers.word_senses import read_sense_tagged

INDEX = "bank%1:17:01:: 1 1 25\nbank%1:14:00:: 2 2 20\nmill%1:06:01:: 3 2 1\nmill%1:06:00:: 4 1 9\n"
USES = {"the river runs past the _": "1:17:01::", "_ loan": "1:14:00::"}


def test_a_probe_finds_what_only_context_holds(models, tmp_path):
    """The tag of "bank" is its place, which a word list cannot know and BERT's positions do."""
    rows = ("bank FIRST\nmill X\n\n", "mill X\nriver X\nbank LAST\n\n", "bank FIRST\n\n")
    (tmp_path / "tags.conll").write_text("".join(rows))
    words, tags = ([row.split()[side::2] for row in rows] for side in (0, 1))
    table = pandas.DataFrame({"words": map(np.array, words), "tags": tags})
    found = jaxemb.probe("pos", tmp_path / "tags.conll", table, models("bert"))
    assert [row["accuracy"] for row in found] == [1, 1, 1]
    assert found[0]["baseline"] == pytest.approx(5 / 6)
    found.save(tmp_path / "layers.svg")
    assert "<svg" in (tmp_path / "layers.svg").read_text("utf-8")


def test_the_nearest_sense_or_else_the_first(models, tmp_path):
    def written(text, word, target):
        return "".join(target if w == "_" else word.format(w) for w in text.split())

    tagged = "<wf cmd=done pos=NN lemma=bank wnsn=1 lexsn={}>bank</wf>\n"
    semcor = (written(t, "<wf cmd=ignore>{}</wf>\n", tagged.format(k)) for t, k in USES.items())
    (tmp_path / "br-a01").write_text("".join(f"<s snum=1>\n{words}</s>\n" for words in semcor))
    asked = [*((text, f"bank%{key}") for text, key in USES.items()), ("_", "mill%1:06:00::")]
    sentences = (
        written(
            text, "<wf>{}</wf>", f'<instance id="{n}" lemma="{k[:4]}" pos="NOUN">bank</instance>'
        )
        for n, (text, k) in enumerate(asked)
    )
    xml = "".join(f"<sentence>{words}</sentence>" for words in sentences)
    (tmp_path / "a.data.xml").write_text(f"<corpus>{xml}</corpus>")
    (tmp_path / "a.gold.key.txt").write_text(
        "".join(f"{n} {k}\n" for n, (_, k) in enumerate(asked))
    )
    (tmp_path / "index.sense").write_text(INDEX)
    files = tmp_path / "br-a01", tmp_path / "a.data.xml"
    found = jaxemb.probe("senses", *files, models("bert"), wordnet=tmp_path / "index.sense")
    assert found[-1] == {"layer": 2, "f1": 1, "baseline": pytest.approx(2 / 3)}
    table = [
        {
            "tokens": text.replace("_", "bank").split(),
            "tags": [f"bank%{key}" if word == "_" else "O" for word in text.split()],
        }
        for text, key in USES.items()
    ]
    again = jaxemb.probe(
        "senses", table, files[1], models("bert"), wordnet=tmp_path / "index.sense"
    )
    assert again == found


def test_the_senseval_sets_are_read_whole(test_data):
    sentences = read_sense_tagged(str(test_data / "data/wsd_eval"))
    assert sum(len(sentence.mentions) for sentence in sentences) == 2282 + 1850 + 455
