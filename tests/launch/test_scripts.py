"""The launch scripts, against stand-ins for the clusters' tools that run everything here."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import time

import pytest

from tests.conftest import missing
from tests.tiny import ROOT

AWKWARD = ["pretrain", "it's a $HOME `x`; y.yaml", "data.train=*.txt", "", 'a  "b"\\\n# c & é']

# A queued resource is the file requests/NAME. A slice is the folder nodes/NAME, with its state,
# and a home for each of two workers. The file broken-VERB makes that verb fail.
GCLOUD = r"""
[ "$1" = alpha ] && shift || case "$*" in *" create "*--autocheckpoint-enabled*) exit 2 ;; esac
cd "$CLOUD"; group=$3 verb=$4 name=$6
[ "$1 $2 $5" = "compute tpus --zone=zone" ] && [ ! -e "broken-$verb" ] || exit 1
case $verb in create | delete) echo "$group $verb $(shift 5; echo "$*")" >>calls ;; esac
node() { mkdir -p "nodes/$1/0" "nodes/$1/1"; echo "$2" >"nodes/$1/of"; echo READY >"nodes/$1/is"; }
for last; do case $last in --node-count=*) count=${last#*=} ;; esac; done
case "$group $verb" in
  "tpu-vm list") for n in $(ls nodes); do echo "$n" | paste - "nodes/$n/is" "nodes/$n/of"; done ;;
  "queued-resources list") for r in $(ls requests); do echo "$r $(cat "requests/$r")"; done ;;
  "tpu-vm create") [ ! -e "nodes/$name" ] && node "$name" ;;
  "tpu-vm delete") rm -r "nodes/$name" ;;
  "queued-resources delete") rm "requests/$name" && rm -rf "nodes/$name" "nodes/$name"-? ;;
  "queued-resources create")
    [ ! -e "requests/$name" ] || exit 1
    if [ -e answer ]; then exec cp answer "requests/$name"; fi
    [ "$count" ] || node "$name" "$name"
    for i in $(seq 0 $((${count:-0} - 1))); do node "$name-$i" "$name"; done
    echo ACTIVE >"requests/$name" ;;
  "tpu-vm scp") cp "$name" "nodes/${7%:}/0" && cp "$name" "nodes/${7%:}/1" ;;
  "tpu-vm ssh")
    cd "nodes/${name#*@}" && [ "$(cat is)" = READY ] || exit 1
    (cd 0 && HOME=$PWD bash -c "${last#--command=}") &
    (cd 1 && HOME=$PWD bash -c "${last#--command=}"); other=$?
    wait $! && [ -d "$PWD" ] && exit $other ;;
  *) exit 2 ;;
esac
"""
# As pip it installs uv, and as uv it installs WORKERS_JAXEMB.
INSTALLER = r"""
for last; do :; done
case $1 in
  -m) mkdir -p jaxemb-uv/bin; cp "$0" jaxemb-uv/bin/uv ;;
  venv) rm -rf jaxemb-env; mkdir -p jaxemb-env/bin; echo "$*" >venv ;;
  pip) echo "$last" >installed; cp "$CLOUD/jaxemb" jaxemb-env/bin ;;
esac
"""
# Works until the file `end` gives it a status, and takes a moment to save.
WORKERS_JAXEMB = r"""
[ -e deaf ] && trap '' TERM || trap 'sleep 0.1; echo saved; exit 143' TERM
trap 'sleep 0.1; echo saved; exit 129' HUP
printf '%s\0' "$JAXEMB_COORDINATOR" "$@" >arguments; echo working; echo $$ >>starts
until [ -s end ]; do [ -e starts ] || exit 137; sleep 0.05; done
status=$(cat end); rm end; exit "$status"
"""
RECORD = "import json,os,sys; json.dump([sys.argv[1:], dict(os.environ)], open('ran', 'w'))"
TOOLS = {
    "bin/jaxemb": f'exec {sys.executable} -c "{RECORD}" "$@"',
    "bin/sbatch": 'for last; do :; done; SLURM_JOB_ID=7 sh -c "${last#--wrap=}"',
    "bin/scontrol": "echo node1; echo node2",
    "bin/srun": 'SLURM_NTASKS=2 SLURM_PROCID=1 exec "$@"',
    "bin/gcloud": GCLOUD,
    "bin/python3": INSTALLER,
    "jaxemb": WORKERS_JAXEMB,
}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    for name in ("bin", "nodes", "requests"):
        (tmp_path / name).mkdir()
    for name, body in TOOLS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHON", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("CLOUD", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("JAXEMB_POLL_TIME", "0.05")

    def run(script, *arguments):
        words = [ROOT / "launch" / script, *arguments]
        return subprocess.run(words, capture_output=True, text=True, timeout=300)

    return run


class Tpu:
    """The TPU `pod`, as its user and as Google Cloud can act on it."""

    def __init__(self, launch, folder):
        self.launch, self.folder, self.supervisors = launch, folder, []

    def __call__(self, *arguments, status=0):
        done = self.launch("tpu.sh", "pod", "zone", *arguments)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def set_up(self, *flags):
        self("create", "v5e-16", *flags)
        self("install", "git+https://example.com/jaxemb.git")

    def homes(self):
        return sorted(self.folder.glob("nodes/*/[01]"))

    def read(self, name):
        return [(h / name).read_text() if (h / name).exists() else "" for h in self.homes()]

    def starts(self):
        return [len(text.split()) for text in self.read("starts")]

    def received(self):
        (text,) = set(self.read("arguments"))
        return text.split("\0")[:-1]

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def states(self):
        return [line.split(maxsplit=2)[2] for line in self("status").splitlines()[1:]]

    def end(self, *statuses):
        for home, status in zip(self.homes(), statuses, strict=False):
            (home / "end").write_text(str(status))

    def supervise(self, *arguments):
        with (self.folder / "said").open("w") as log:
            words = [ROOT / "launch/tpu.sh", "pod", "zone", "supervise", *arguments]
            self.supervisors.append(subprocess.Popen(words, stderr=log, start_new_session=True))
        self.wait_for("The job is running")
        wait_until(lambda: all(self.starts()))
        return self.supervisors[-1]

    def wait_for(self, words, times=1):
        wait_until(lambda: (self.folder / "said").read_text().count(words) >= times)

    def become(self, state):
        (self.folder / "next").write_text(f"{state}\n")
        (self.folder / "next").replace(self.folder / "nodes/pod/is")  # never seen half written

    def take(self, by="SERVICE"):
        (self.folder / "nodes").rename(self.folder / "taken")
        (self.folder / "nodes").mkdir()
        for path in self.folder.glob("taken/*/?/starts"):
            path.unlink()
        (self.folder / "requests/pod").write_text(f"SUSPENDED {by}")


@pytest.fixture
def tpu(launch, tmp_path):
    if not shutil.which("flock"):
        missing("needs Linux, to stand in for a TPU's workers")
    tpu = Tpu(launch, tmp_path)
    yield tpu
    for supervisor in tpu.supervisors:
        if supervisor.poll() is None:
            os.killpg(supervisor.pid, signal.SIGKILL)
            supervisor.wait()
    for home in tpu.homes():
        with contextlib.suppress(FileNotFoundError):
            (home / "starts").unlink()


@pytest.mark.parametrize(
    ("script", "arguments", "setting"),
    [
        ("gpu.sh", [], ("JAX_PLATFORMS", "cuda,cpu")),
        ("local.sh", ["1"], ("JAXEMB_NUM_PROCESSES", "1")),
        ("slurm.sh", ["2", "8"], ("JAXEMB_COORDINATOR", "node1:20007")),
        ("slurm.sh", ["2", "0"], ("JAXEMB_PROCESS_ID", "1")),
    ],
)
def test_arguments_arrive_unchanged(launch, tmp_path, script, arguments, setting):
    dry = launch(script, "--dry-run", *arguments, *AWKWARD)
    assert shlex.split(dry.stdout)[0] in ("env", "sbatch")
    assert not (tmp_path / "ran").exists()

    assert launch(script, *arguments, *AWKWARD).returncode == 0
    received, environment = json.loads((tmp_path / "ran").read_text())
    assert received == AWKWARD
    assert setting in environment.items()


@pytest.mark.parametrize(
    "line",
    [
        *("gpu.sh", "local.sh", "slurm.sh", "slurm.sh 0 8 plan", "tpu.sh", "tpu.sh .. zone delete"),
        *(f"tpu.sh pod zone {rest}" for rest in ("create", "install", "logs x", "stop now")),
    ],
)
def test_wrong_arguments_get_the_usage(launch, line):
    done = launch(*line.split())
    assert done.returncode == 2
    assert "[--dry-run]" in done.stderr


@pytest.mark.parametrize(
    "given", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"]
)
def test_the_share_of_gpu_memory_has_one_name(launch, tmp_path, monkeypatch, given):
    if given:
        monkeypatch.setenv(given, "0.5")
    launch("gpu.sh", "plan")
    _, environment = json.loads((tmp_path / "ran").read_text())
    fractions = {name: value for name, value in environment.items() if "MEM_FRACTION" in name}
    assert fractions == {"XLA_CLIENT_MEM_FRACTION": "0.5" if given else "0.9"}


def test_slurm_asks_for_what_it_is_told(launch, monkeypatch):
    def flags(gpus):
        return shlex.split(launch("slurm.sh", "--dry-run", "2", gpus, "plan").stdout)[:-1]

    assert {"--nodes=2", "--gpus-per-node=8", "--signal=B:USR1@300"} <= set(flags("8"))
    assert not any("gpus" in flag for flag in flags("0"))
    assert "--mem=0" in flags("8")
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "64G")
    assert "--mem=0" not in flags("8")
    monkeypatch.setenv("JAXEMB_LEAD_TIME", "900")
    assert "--signal=B:USR1@900" in flags("8")
    monkeypatch.setenv("JAXEMB_LEAD_TIME", "5m")
    assert "seconds" in launch("slurm.sh", "2", "8", "plan").stderr


@pytest.mark.parametrize(
    "action",
    ["create v4-8", "install .", "plan x", "supervise plan", "status", "logs", "stop", "delete"],
)
def test_a_dry_run_only_prints(launch, tmp_path, action):
    (tmp_path / "bin/gcloud").write_text("#!/bin/sh\ntouch called")
    words = [ROOT if word == "." else word for word in action.split()]
    done = launch("tpu.sh", "--dry-run", "pod", "zone", *words)
    assert (done.returncode, shlex.split(done.stdout)[0]) == (0, "gcloud")
    assert not (tmp_path / "called").exists() and not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("arguments", "group", "flags"),
    [
        (
            "v4-32",
            "tpu-vm",
            "--version=tpu-ubuntu2204-base --accelerator-type=v4-32 --autocheckpoint-enabled",
        ),
        (
            "v9-8 --runtime=x --no-autocheckpoint-enabled --tags=a",
            "tpu-vm",
            "--version=x --accelerator-type=v9-8 --tags=a",
        ),
        (
            "v5e-8 --spot",
            "queued-resources",
            "--node-id=pod --runtime-version=v2-alpha-tpuv5-lite"
            " --accelerator-type=v5litepod-8 --autocheckpoint-enabled --spot",
        ),
        (
            "v5p-8 --queued",
            "queued-resources",
            "--node-id=pod --runtime-version=v2-alpha-tpuv5 --accelerator-type=v5p-8"
            " --autocheckpoint-enabled",
        ),
        (
            "v6e-16 --slices=2",
            "queued-resources",
            "--node-count=2 --runtime-version=v2-alpha-tpuv6e --accelerator-type=v6e-16"
            " --autocheckpoint-enabled",
        ),
    ],
)
def test_create_and_delete(tpu, arguments, group, flags):
    assert "pod is ready" in tpu("create", *arguments.split())
    assert "exists already" in tpu("create", *arguments.split(), status=1)
    assert tpu.calls() == [f"{group} create pod {flags}"]
    tpu("delete")
    assert tpu.calls()[1].startswith(f"{group} delete pod")
    assert tpu("status") == "pod is absent.\n"


def test_create_says_what_is_wrong(tpu, tmp_path):
    assert "--runtime" in tpu("create", "v9-8", status=1)
    assert "GKE" in tpu("create", "tpu7x-8", "--runtime=x", status=1)
    assert "--slices=N" in tpu("create", "v4-8", "--slices", "2", status=1)
    (tmp_path / "answer").write_text("FAILED")
    assert "it is failed" in tpu("create", "v4-8", "--queued", status=1)


def test_a_job_from_start_to_stop_on_two_slices(tpu):
    tpu("create", "v5e-16", "--slices=2")
    assert "not installed" in tpu("plan", status=1)
    tpu("install", "git+https://example.com/jaxemb.git")
    assert tpu.states() == ["idle"] * 4
    tpu(*AWKWARD)
    wait_until(lambda: tpu.starts() == [1] * 4)
    assert tpu.received() == ["auto", *AWKWARD]
    assert tpu.states() == ["running"] * 4
    assert tpu("logs", "1").count(": working") == 4

    tpu.end(1)  # one worker that is left is enough to refuse
    for second in (AWKWARD, ["install", "x"], ["supervise", "plan"]):
        assert "running on pod" in tpu(*second, status=1)
    assert tpu.starts() == [1] * 4

    wait_until(lambda: "exited 1" in tpu.states())
    tpu("stop")
    assert [log.endswith("saved\n") for log in tpu.read("jaxemb.log")] == [False, True, True, True]
    assert sorted(tpu.states()) == ["exited 1", "stopped", "stopped", "stopped"]


def test_two_starts_at_once_make_one_job(tpu):
    tpu.set_up()
    both = [subprocess.Popen([ROOT / "launch/tpu.sh", "pod", "zone", "plan"]) for _ in range(2)]
    assert 1 in [start.wait(60) for start in both]
    wait_until(lambda: tpu.starts() == [1, 1])


def test_stop_kills_a_job_that_never_saves(tpu, monkeypatch):
    tpu.set_up()
    (tpu.homes()[0] / "deaf").touch()
    tpu("plan")
    wait_until(lambda: tpu.starts() == [1, 1])
    monkeypatch.setenv("JAXEMB_STOP_TIMEOUT", "1")
    assert "killing jaxemb" in tpu("stop")
    assert tpu.states() == ["stopped"] * 2


def test_a_tpu_made_by_hand_is_used_but_never_replaced(tpu, launch, monkeypatch):
    subprocess.run(["gcloud", "compute", "tpus", "tpu-vm", "create", "--zone=zone", "pod"])
    monkeypatch.setenv("PYTHON", "/opt/my python")
    tpu("install", "file:///on/the/workers")
    assert tpu.read("installed") == ["jaxemb[tpu,gcs] @ file:///on/the/workers\n"] * 2
    assert "--python /opt/my python" in tpu.read("venv")[0]
    assert launch("tpu.sh", "ada@pod", "zone", "plan").returncode == 0
    supervisor = tpu.supervise("plan")
    assert tpu.starts() == [1, 1]
    tpu.become("PREEMPTED")
    assert supervisor.wait(60) == 1
    assert len(tpu.calls()) == 1


def test_a_checkout_reaches_the_workers_with_all_that_it_packages(tpu):
    tpu("create", "v4-16")
    tpu("install", ROOT)
    assert tpu.read("installed") == ["jaxemb[tpu,gcs] @ ./jaxemb.tar.gz\n"] * 2
    with tarfile.open(tpu.homes()[1] / "jaxemb.tar.gz") as archive:
        assert {"setup.cfg", "jaxemb/py.typed", "configs/sample.txt"} <= set(archive.getnames())


@pytest.mark.parametrize("slices", [1, 2])
def test_a_spot_tpu_that_is_taken_is_made_again(tpu, tmp_path, slices):
    wheel = tmp_path / "jaxemb-1-py3-none-any.whl"
    wheel.write_text("as installed")
    tpu("create", "v5e-16", "--spot", f"--slices={slices}", "--description=it's mine")
    assert "not the name of an extra" in tpu("install", wheel, "a]", status=1)
    tpu("install", wheel, "wandb", "s3")
    wheel.write_text("changed since")
    supervisor = tpu.supervise(*AWKWARD)
    tpu.take()
    tpu.wait_for("The job is running", 2)
    wait_until(lambda: tpu.starts() == [1, 1] * slices)
    first, deletion, second = tpu.calls()
    assert (deletion, second) == ("queued-resources delete pod --force --quiet", first)
    assert set(tpu.read("installed")) == {f"jaxemb[tpu,gcs,wandb,s3] @ ./{wheel.name}\n"}
    assert tpu.read(wheel.name) == ["as installed"] * 2 * slices
    assert tpu.received() == ["auto", *AWKWARD]
    tpu.end(0, 0, 0, 0)
    assert supervisor.wait(60) == 0


@pytest.mark.parametrize("event", ["maintenance", "reboot", "new disk", "abort"])
def test_an_interrupted_job_starts_again_on_every_worker(tpu, event):
    tpu.set_up()
    supervisor = tpu.supervise("plan")
    tpu.become("REPAIRING")
    tpu.wait_for("REPAIRING")
    home = tpu.homes()[0]
    if event == "reboot":
        os.killpg(os.getpgid(int((home / "starts").read_text())), signal.SIGKILL)
    else:
        tpu.end(*{"maintenance": (143, 1), "new disk": (1,), "abort": (134,)}[event])
    subprocess.run(["flock", home / "jaxemb-job/lock", "true"], timeout=60)
    if event == "new disk":
        shutil.rmtree(home / "jaxemb-env")
    tpu.become("READY")
    wait_until(lambda: tpu.starts() == [2, 2])
    tpu.end(0, 0)
    assert supervisor.wait(60) == 0
    assert len(tpu.calls()) == 1


def test_a_hangup_lets_the_job_save_and_is_no_setback(tpu, tmp_path):
    tpu.set_up()
    tpu.supervise("plan")
    tpu.become("REPAIRING")
    tpu.wait_for("REPAIRING")
    for home in tpu.homes():
        os.killpg(os.getpgid(int((home / "starts").read_text())), signal.SIGHUP)
        subprocess.run(["flock", home / "jaxemb-job/lock", "true"], timeout=60)
    assert tpu.read("jaxemb-job/status") == ["129\n"] * 2
    tpu.become("READY")
    tpu.wait_for("The job was interrupted")
    wait_until(lambda: tpu.starts() == [2, 2])


def test_a_failure_is_not_retried(tpu):
    tpu.set_up("--spot")
    supervisor = tpu.supervise("plan")
    tpu.end(1)
    assert supervisor.wait(60) == 1
    tpu.wait_for("The job failed")
    assert tpu.starts() == [1, 1]
    assert "running" not in tpu.states()


def test_setbacks_are_not_retried_for_ever(tpu, tmp_path):
    tpu.set_up("--spot")
    supervisor = tpu.supervise("plan")
    (tmp_path / "answer").write_text("FAILED")
    tpu.take()
    assert supervisor.wait(60) == 1
    assert sum("create" in call for call in tpu.calls()) == 6


def test_losing_touch_restarts_nothing(tpu, tmp_path):
    tpu.set_up("--spot")
    supervisor = tpu.supervise("plan")
    assert "already supervising" in tpu("supervise", "plan", status=1)
    for verb, words in (("list", "is unknown"), ("ssh", "not every worker answers")):
        (tmp_path / f"broken-{verb}").touch()
        tpu.wait_for(words)
        (tmp_path / f"broken-{verb}").unlink()
    tpu.end(0, 0)
    assert supervisor.wait(60) == 0
    assert (tpu.starts(), len(tpu.calls())) == ([1, 1], 1)


@pytest.mark.parametrize("how", ["stop", "delete", "stop from elsewhere", "delete in the console"])
def test_what_the_user_ends_stays_ended(tpu, tmp_path, monkeypatch, how):
    tpu.set_up("--spot")
    supervisor = tpu.supervise("plan")
    if "elsewhere" in how:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    if "console" in how:
        tpu.take(by="USER")
    else:
        tpu(how.split()[0])
    assert supervisor.wait(60) != 0
    assert tpu.starts() == ([1, 1] if "stop" in how else [])
    assert sum("create" in call for call in tpu.calls()) == 1


def test_stop_ends_a_supervisor_that_waits_in_the_queue(tpu, tmp_path):
    tpu.set_up("--spot")
    supervisor = tpu.supervise("plan")
    (tmp_path / "answer").write_text("WAITING_FOR_RESOURCES")
    tpu.take()
    tpu.wait_for("WAITING_FOR_RESOURCES")
    tpu("stop")
    assert supervisor.wait(60) == 143
