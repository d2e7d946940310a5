import json
import os
import subprocess
import sys

import h5py
import numpy as np
import pytest

import jaxemb
from jaxemb.cli.main import main
from tests.tiny import SAMPLE


@pytest.fixture
def jaxemb_here(monkeypatch, capfd, tmp_path):
    """Run the command in this process, which is quicker. Gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(os.environ))

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["jaxemb", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        if ended.value.code:
            raise RuntimeError(ended.value.code)
        return capfd.readouterr().out

    return run


@pytest.mark.parametrize(
    "arguments", [["--help"], ["embed", "--help"], ["embed", "no.txt", "-m", "x"]]
)
def test_help_and_early_mistakes_need_no_jax(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "jaxemb", *arguments]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert "Usage" in ran.stdout or "Error: No such file: no.txt." in ran.stderr
    assert "| jax\n" not in ran.stderr.replace("  ", "").replace("|jax", "| jax")
    assert "Traceback" not in ran.stderr


def test_a_pipe_under_any_locale(command, runs, models):
    env = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    ran = command("embed", "-", "-m", runs("elmo"), stdin="naïve café\n" + "x" * 60, env=env)
    first, _ = map(json.loads, ran.stdout.splitlines())
    assert first["words"] == ["naïve", "café"]
    np.testing.assert_allclose(
        first["vectors"], models("elmo").embed("naïve café").vectors, atol=1e-5
    )
    assert ran.stderr.startswith("Warning: 1 word(s) are longer than 48 bytes")


def test_a_record_for_each_line(jaxemb_here, runs, kind, tmp_path):
    (tmp_path / "in.txt").write_text("either / or.\nyes\nyes\n\n")
    jaxemb_here(
        "embed", "in.txt", "-m", runs(kind), "-o", "a.hdf5", "--layers", "0,-1", "--pretokenized"
    )
    with h5py.File(tmp_path / "a.hdf5") as file:
        assert [file[str(n)].shape for n in range(len(file))] == [(2, n, 32) for n in (3, 1, 1, 0)]


def test_a_terminal_gets_a_short_table(jaxemb_here, runs, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = jaxemb_here("embed", SAMPLE, "-m", runs("bert"))
    assert "river" in shown and "There is more" in shown and len(shown.splitlines()) < 150


def test_prepare_pretrain_evaluate_export(jaxemb_here, runs, tmp_path):
    config = runs("bert") / "config.yaml"
    jaxemb_here("prepare", config, "-o", "corpus")
    jaxemb_here("pretrain", config, "--workdir", "run", "data.train=corpus")
    scores = json.loads(
        jaxemb_here("evaluate", SAMPLE, "train.batch_size=8", "-m", "run", "--json")
    )
    assert 0 <= scores["accuracy"] <= 1 < scores["perplexity"] < 300
    jaxemb_here("export", "run", "out", "--format", "huggingface")
    assert jaxemb.load(tmp_path / "out").dim == 32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("embed empty.txt -m {bert}", "empty.txt is empty"),
        ("embed {text} -m {bert} --layers 9 -o a.h5", "no layer 9"),
        ("embed {text} -m {bert} --layers top", "--layers takes"),
        ("embed {text} -m ./nothing -o a.h5", "No such file or folder"),
        ("embed {text} -m {bert} --attention fused --dtype bfloat16", "needs a TPU"),
        ("export {bert} out --format bilm", "Only ELMo"),
        ("pretrain bert-tny --workdir run", "Did you mean 'bert-tiny'"),
        ("pretrain bert-tiny --workdir run data.train=no.txt", "No such file"),
        ("plan bert-tiny --topology v9-8", "not a TPU slice"),
    ],
)
def test_mistakes_get_one_message_and_leave_nothing(
    jaxemb_here, runs, tmp_path, arguments, message
):
    (tmp_path / "empty.txt").touch()
    with pytest.raises(RuntimeError, match=f"^Error: .*{message}"):
        jaxemb_here(*(word.format(bert=runs("bert"), text=SAMPLE) for word in arguments.split()))
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_no_network(command, tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    ran = command("embed", SAMPLE, "-m", "google-bert/bert-base-uncased", env=env)
    assert ran.returncode == 1 and len(ran.stderr.splitlines()) == 1
    assert "Check the name and the network" in ran.stderr
