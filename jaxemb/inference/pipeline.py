"""Keeping the host and the devices busy at once, on successive chunks of texts."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from jax.sharding import Mesh

from jaxemb.devices import sharding
from jaxemb.formats.embeddings import Embedding
from jaxemb.inference.device_pooling import Vectors
from jaxemb.inference.pooling import Pooler

T = TypeVar("T")
Results = Callable[[], list[Embedding]]
"""Waits for a chunk's results."""

_STAGES = ("tokenize", "dispatch", "collect")
# Programs that span several devices must reach each in the same order, whichever thread asks.
_dispatching = threading.Lock()


class Work(NamedTuple):
    """A chunk that is ready for the devices."""

    pooler: Pooler
    present: Callable[[Vectors], list[Embedding]]


def run_chunks(
    chunks: Iterable[T],
    prepare: Callable[[T], Work],
    layers: Sequence[int],
    mesh: Mesh,
    before_last: Callable[[], None],
) -> Iterator[list[Embedding]]:
    """Each chunk's results, in order. The input is read only in the caller's thread.

    A CPU's cores are all at work on the model, so there the next chunk is merely begun before one
    is yielded. With an accelerator the host is the slower side, and each stage has a thread: while
    the caller writes one chunk, the next three are being collected, computed and tokenized.
    """

    def start(work: Work) -> Results:
        vectors = work.pooler.start(layers, mesh)
        return lambda: work.present(vectors())

    with contextlib.ExitStack() as stack:
        if sharding.platform(mesh) == "cpu":
            pending, ahead = (start(prepare(chunk)) for chunk in chunks), 1
        else:
            threads = [ThreadPoolExecutor(1, f"jaxemb-{stage}") for stage in _STAGES]
            for thread in threads:
                stack.callback(thread.shutdown, wait=False, cancel_futures=True)
            steps = (functools.partial(prepare, chunk) for chunk in chunks)
            pending, ahead = (_in_threads(threads, step, start) for step in steps), len(threads)
        queue: collections.deque[Results] = collections.deque()
        for results in pending:
            queue.append(results)
            if len(queue) > ahead:
                yield queue.popleft()()
        while queue:
            finished = queue.popleft()()
            if not queue:
                before_last()
            yield finished


def _in_threads(
    threads: Sequence[ThreadPoolExecutor],
    prepare: Callable[[], Work],
    start: Callable[[Work], Results],
) -> Results:
    tokenizing, dispatching, collecting = threads
    prepared = tokenizing.submit(prepare)

    def dispatch() -> Results:
        work = prepared.result()
        with _dispatching:
            return start(work)

    started = dispatching.submit(dispatch)
    return collecting.submit(lambda: started.result()()).result
