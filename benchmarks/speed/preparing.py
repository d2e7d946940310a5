"""Time `jaxemb prepare` on one worker and on two, and on ten times the corpus.

    python -m benchmarks.speed.preparing [--copies 40] [--corpus FILE]

The corpus is copies of one file. That gives no advantage, since shards are independent.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import distributed
import psutil

from benchmarks.harness import DATA, jaxemb_command
from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
from jaxemb.formats.decoding import open_bytes

VOCABULARY = "google-bert/bert-base-uncased"


def measure(*arguments, cores=2):
    """Seconds, CPU seconds, and the peak memory of the command and its workers together."""
    env = os.environ | {"LOKY_MAX_CPU_COUNT": str(cores)}
    command = list(map(str, jaxemb_command("prepare", *arguments)))
    before, started, peak = os.times(), time.perf_counter(), 0
    process = psutil.Popen(command, env=env, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.2)
    assert not process.returncode, command
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return time.perf_counter() - started, cpu, peak


def tokenizer_alone(text):
    backend, lines = read_vocabulary(VOCABULARY)._backend, text.decode().splitlines()
    started = time.process_time()
    for start in range(0, len(lines), 1000):
        backend.encode_batch(lines[start : start + 1000], add_special_tokens=False)
    return len(text) / 1e6 / (time.process_time() - started)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--copies", type=int, default=40)
    parser.add_argument(
        "--corpus", type=Path, default=DATA / "wikitext2/wiki.train.shuffled.tokens.gz"
    )
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # so that one worker is one core
    with open_bytes(options.corpus) as file:
        text = file.read()
    print(f"The tokenizers library alone: {tokenizer_alone(text):.2f} MB per CPU-second")

    with tempfile.TemporaryDirectory() as folder:
        files, output = [f"{folder}/{n}.txt" for n in range(options.copies)], Path(folder, "out")
        for name in files:
            Path(name).write_bytes(text)

        def run(title, *arguments, copies=options.copies, cores=2):
            given = arguments or ("bert-base", f"vocabulary.path={VOCABULARY}")
            corpus = f"data.train={files[:copies]}"
            seconds, cpu, peak = measure(*given, "-o", output, corpus, cores=cores)
            megabytes = copies * len(text) / 1e6
            stored = sum(file.stat().st_size for file in output.iterdir()) / 1e6
            shutil.rmtree(output)
            here = f", {megabytes / cpu:.2f} MB per CPU-second, {peak / 2**20:,.0f} MiB"
            print(
                f"{title}: {megabytes:.0f} MB into {stored:.0f} MB in {seconds:.1f} s"
                + here * ("--scheduler" not in given),
                flush=True,
            )
            return seconds

        one, two = run("One core", cores=1), run("Two cores")
        print(f"Two cores are {one / two:.2f} times as fast as one")
        run("Two cores, a tenth of the corpus", copies=options.copies // 10)
        run("Two cores, learning WordPiece from 1%", "bert-base", "vocabulary.sample=0.01")
        run("Two cores, learning ELMo's words from all", "elmo-original")
        times = []
        for count in (1, 2):
            local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            with distributed.LocalCluster(
                n_workers=count, threads_per_worker=1, **local
            ) as cluster:
                given = f"vocabulary.path={VOCABULARY}", "--scheduler", cluster.scheduler_address
                times.append(run(f"{count} Dask worker(s)", "bert-base", *given))
        print(f"Two Dask workers are {times[0] / times[1]:.2f} times as fast as one")


if __name__ == "__main__":
    main()
