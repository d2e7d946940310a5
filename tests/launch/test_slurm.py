"""launch/slurm.sh on a real Slurm of one node, in namespaces of its own."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import yaml

from jaxemb.config import override
from tests.conftest import missing
from tests.tiny import ROOT, tiny_config

pytestmark = pytest.mark.slow

# The jobs share the node, and a requeued one may start again after 5 s rather than 120.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SelectType=select/linear
SchedulerParameters=sched_interval=2,batch_sched_delay=0
KillWait=30
NodeName=localhost
PartitionName=all Nodes=localhost Default=YES OverSubscribe=FORCE:8
"""
# Slurm resolves no names while 127.0.0.1 is the only address. When `read` returns, the first
# process of the namespace ends, and the kernel ends all the others.
DAEMONS = """
ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname localhost
head -c 128 /dev/urandom > munge.key; chmod 600 munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
  --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -D >&2 &
slurmd -D >&2 &
echo started; read -r _
"""
# `deaf` and `idle` stand for a command that cannot save in time, and one that has yet to begin.
JAXEMB = f"""#!/bin/sh
case $1 in
  deaf) trap '' TERM; [ "$SLURM_RESTART_COUNT" ] || exec sleep 600 ;;
  idle) exec sleep 600 ;;
  *) exec {sys.executable} -m jaxemb "$@" ;;
esac
"""
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


class Cluster:
    def __init__(self, folder, daemons, env):
        self.folder, self.env = folder, env
        self.enter = ["nsenter", f"--target={daemons.pid}", "--net", "--uts"]

    def run(self, *words, **variables):
        return subprocess.check_output(
            [*self.enter, *words], env=self.env | variables, cwd=self.folder, text=True, timeout=60
        )

    def submit(self, *arguments, minutes=10, lead=45, **variables):
        variables |= {"SBATCH_TIMELIMIT": str(minutes), "JAXEMB_LEAD_TIME": str(lead)}
        return self.run(ROOT / "launch/slurm.sh", "1", "0", *arguments, **variables).split()[-1]

    def log(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def wait_until(self, condition):
        deadline = time.monotonic() + 200
        while not (found := condition()):
            logs = [path.read_text()[-2000:] for path in sorted(self.folder.glob("*.out"))]
            assert time.monotonic() < deadline, "\n".join(logs)
            time.sleep(1)
        return found

    def outcome(self, job):
        """Once the job has left the queue: its state, exit status and number of restarts."""
        self.wait_until(lambda: job not in self.run("squeue", "--format=%i").split())
        facts = dict(re.findall(r"(\w+)=(\w+)", self.run("scontrol", "show", "job", job)))
        return facts["JobState"], int(facts["ExitCode"]), int(facts["Restarts"])


@pytest.fixture
def cluster():
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    for tool in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter"):
        if not shutil.which(tool, path=path):
            missing(f"needs {tool}")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        missing("needs to make namespaces, as root")

    # Not tmp_path, which can be too long for the address of a socket.
    with tempfile.TemporaryDirectory() as name, Path(name, "daemons.out").open("w") as log:
        folder = Path(name)
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "bin").mkdir()
        (folder / "bin/jaxemb").write_text(JAXEMB)
        (folder / "bin/jaxemb").chmod(0o755)
        env = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
        env |= {"PATH": f"{folder}/bin:{path}", "PYTHONPATH": str(ROOT)}
        env |= {"SLURM_CONF": str(folder / "slurm.conf")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(
            [*UNSHARE, "sh", "-ec", DAEMONS], env=env, cwd=folder, **pipes
        ) as daemons:
            assert daemons.stdout.readline(), Path(log.name).read_text()
            cluster = Cluster(folder, daemons, env)
            cluster.wait_until(lambda: "idle" in cluster.run("sinfo"))
            yield cluster


def test_only_the_time_limit_requeues_a_job(cluster):
    """One test, so that the jobs wait out their limits side by side."""
    train = {"steps": 10**7, "log_every": 100, "checkpoint_every": 10**7}
    config = yaml.safe_dump(override(tiny_config("bert"), {"train": train}))
    (cluster.folder / "tiny.yaml").write_text(config)
    training = cluster.submit("pretrain", "tiny.yaml", "--workdir", "it's a run", minutes=2)
    late = cluster.submit("deaf", minutes=1, lead=1)
    no_time = cluster.submit("idle", minutes=5, lead=300)
    at_most = cluster.submit("idle", minutes=2, JAXEMB_MAX_REQUEUES="0")
    success = cluster.submit("--version")
    failure = cluster.submit("pretrain", "no-such.yaml", "--workdir", "never")

    cluster.wait_until(lambda: "Resuming" in cluster.log(training))
    saved = re.search(r"saved step ([\d,]+)", cluster.log(training))[1]
    assert f"Resuming from step {saved}:" in cluster.log(training)
    cluster.run("scancel", training)

    state, _, restarts = cluster.outcome(training)
    assert state == "CANCELLED"
    assert restarts == cluster.log(training).count("Requeueing") >= 1
    assert "saved step" in cluster.log(training).partition("Resuming")[2]
    assert cluster.outcome(late) == ("COMPLETED", 0, 1)
    assert cluster.outcome(no_time) == cluster.outcome(at_most) == ("FAILED", 143, 0)
    assert cluster.outcome(success) == ("COMPLETED", 0, 0)
    assert cluster.outcome(failure) == ("FAILED", 1, 0)
