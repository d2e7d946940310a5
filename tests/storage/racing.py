import threading
from concurrent.futures import ThreadPoolExecutor

from jaxemb.errors import InputError
from jaxemb.storage.locks import FolderLock


def count_winners(folder, jobs=4):
    """Start jobs at one moment. Each that gets the folder keeps it until all have an answer."""
    barrier = threading.Barrier(jobs, timeout=60)

    def job(_):
        barrier.wait()
        try:
            with FolderLock(folder):
                barrier.wait()
                return True
        except InputError as error:
            barrier.wait()
            assert "is in use" in str(error)
            return False

    with ThreadPoolExecutor(jobs) as pool:
        return sum(pool.map(job, range(jobs)))
