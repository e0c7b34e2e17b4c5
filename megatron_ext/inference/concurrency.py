"""Running several batches at once on a CPU, each on a share of torch's threads.

The operations between GEMMs are too small to divide well among threads, and Python runs between
them. Concurrent batches fill those gaps.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

_MAX_WORKER_COUNT = 4  # the workers share the GIL
# The most batches that `map_batches` has read and not yet returned.
MAX_PENDING_BATCHES = 2 * _MAX_WORKER_COUNT + 1

# Held while torch's default thread count has a temporary value.
_default_count_lock = threading.Lock()
os.register_at_fork(
    before=_default_count_lock.acquire,
    after_in_parent=_default_count_lock.release,
    after_in_child=_default_count_lock.release,
)


def map_batches[BatchT, ResultT](
    run_batch: Callable[[BatchT], ResultT], batches: Iterable[BatchT], device: torch.device
) -> Iterator[ResultT]:
    """Yield `run_batch(batch)` for each batch in order, computed without gradients.

    Args:
        run_batch: A thread-safe function that runs no collective.
        batches: Read on the calling thread, up to `MAX_PENDING_BATCHES` ahead of the results.
        device: The device that `run_batch` computes on. A GPU runs one batch at a time.
    """
    run_batch = torch.no_grad()(run_batch)
    thread_count = torch.get_num_threads()
    worker_count = math.gcd(thread_count, _MAX_WORKER_COUNT)
    # Only OpenMP has a thread count for each calling thread.
    if worker_count == 1 or device.type != "cpu" or not torch.backends.openmp.is_available():
        yield from map(run_batch, batches)
        return
    waiting: deque[BatchT] = deque()
    futures: deque[Future[ResultT]] = deque()
    executor = ThreadPoolExecutor(
        worker_count, initializer=_set_worker_threads, initargs=(thread_count // worker_count,)
    )
    try:
        for batch in batches:
            waiting.append(batch)
            if len(waiting) > worker_count:
                futures += [
                    executor.submit(run_batch, waiting.popleft()) for _ in range(worker_count)
                ]
            while len(futures) > worker_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
    # The last batches would leave workers idle, so each gets all threads.
    yield from map(run_batch, waiting)


def _set_worker_threads(thread_count: int) -> None:
    """Set the calling thread's `thread_count`, and preserve the default that new threads get."""
    with _default_count_lock:
        default_count = torch.get_num_threads()  # otherwise the first operation would apply it
        torch.set_num_threads(thread_count)
        # That call also sets the default. Restoring it on this thread would reset its own count.
        restoring_thread = threading.Thread(target=torch.set_num_threads, args=[default_count])
        restoring_thread.start()
        restoring_thread.join()
