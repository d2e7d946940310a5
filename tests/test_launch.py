import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.tiny import ROOT

AWKWARD = ["pretrain", "it's a $HOME `x`; y.yaml", "data.train=*.txt"]


@pytest.fixture
def launch(tmp_path):
    """Run a script with stand-ins for the cluster's tools, which run the command here."""
    record = "import json,os,sys; json.dump([sys.argv[1:], dict(os.environ)], open('ran', 'w'))"
    last = 'for last; do :; done; sh -c "${last#--*=}\nwait"'
    tools = {
        "jaxemb": f'exec {sys.executable} -c "{record}" "$@"',
        "gcloud": last,
        "sbatch": f"export SLURM_JOB_ID=7; {last}",
        "scontrol": "echo node1; echo node2",
        "srun": 'SLURM_NTASKS=2 SLURM_PROCID=1 exec "$@"',
    }
    folder = tmp_path / "jaxemb-env" / "bin"
    folder.mkdir(parents=True)
    for name, body in tools.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    env = {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}"}

    def run(script, *arguments):
        words = [ROOT / "launch" / script, *arguments]
        return subprocess.run(words, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("script", "arguments", "setting"),
    [
        ("gpu.sh", [], ("JAX_PLATFORMS", "cuda,cpu")),
        ("local.sh", ["1"], ("JAXEMB_NUM_PROCESSES", "1")),
        ("slurm.sh", ["2", "8"], ("JAXEMB_COORDINATOR", "node1:20007")),
        ("tpu.sh", ["pod", "zone"], ("JAXEMB_COORDINATOR", "auto")),
    ],
)
def test_arguments_arrive_unchanged(launch, tmp_path, script, arguments, setting):
    dry = launch(script, "--dry-run", *arguments, *AWKWARD)
    assert shlex.split(dry.stdout)[0] in ("env", "sbatch", "gcloud")
    assert not (tmp_path / "ran").exists()

    assert launch(script, *arguments, *AWKWARD).returncode == 0
    received, environment = json.loads((tmp_path / "ran").read_text())
    assert received == AWKWARD
    assert setting in environment.items()

    bare = launch(script)
    assert bare.returncode == 2
    assert "[--dry-run]" in bare.stderr
