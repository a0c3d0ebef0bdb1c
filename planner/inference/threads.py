"""Running independent jobs at once, each on a share of PyTorch's threads.

That is faster than all threads on one job, whose every operation waits for the slowest core.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

_worker_state = threading.local()


@contextmanager
def start_workers(worker_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield an executor whose workers share the calling thread's `torch.get_num_threads()`.

    On exit, waiting jobs are cancelled, and running ones at their next item of `map_in_threads`.
    """
    thread_count, stop_event = torch.get_num_threads(), threading.Event()

    def initialise_worker() -> None:
        _worker_state.stop_event = stop_event
        torch.get_num_threads()  # the first call in a thread would overwrite the limit
        torch.set_num_threads(max(1, thread_count // worker_count))

    executor = ThreadPoolExecutor(worker_count, initializer=initialise_worker)
    try:
        yield executor
    finally:
        stop_event.set()
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # also the default of new threads


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterator[Result]:
    """Yield the result of each item in order. At most `worker_count` are computed ahead."""
    items = _iterate_until_stopped(items)
    if worker_count <= 1:
        yield from map(function, items)
        return
    with start_workers(worker_count) as executor:
        futures = deque[Future[Result]]()
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > worker_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _iterate_until_stopped[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Raise `CancelledError` if this thread is a worker whose executor has exited."""
    for item in items:
        if (stop_event := getattr(_worker_state, "stop_event", None)) and stop_event.is_set():
            raise CancelledError
        yield item
