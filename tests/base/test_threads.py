"""The package's threads outlive the main thread, never hold up an exit, and can be ended from any thread."""

import gc
import threading

import pytest

import shufcache as sc
from shufcache._base.threads import Pool, ThreadGroup
from shufcache._engine import order
from tests.processes import PATIENCE, after_the_main_thread, late_threads, run, wait_until


@late_threads
@pytest.mark.parametrize(
    "pipeline",
    [
        "sc.from_sequence(range(300)).map(abs, workers=2)",
        "sc.from_sequence(range(300)).map(abs, workers=1, processes=True)",
        "sc.from_sequence(range(300)).interleave(lambda n: [n], 2, workers=2)",
        "sc.cache(((n, bytes(100_000)) for n in range(300))).adapt().unshuffled().map(lambda r: r[0])",
    ],
)
def test_work_goes_on_after_the_main_thread_has_ended(pipeline):
    assert after_the_main_thread(f"list({pipeline})") == list(range(300))


def test_a_call_that_has_begun_finishes_before_the_program_ends():
    code = """
        import threading
        from shufcache._base.threads import Pool
        begun, pool = threading.Event(), Pool(1, "test")
        pool.submit(lambda: begun.set() or time.sleep(0.3) or print(1))
        begun.wait()
    """
    assert run(code) == 1


def test_closing_a_pool_drops_the_calls_that_have_not_begun():
    begun = threading.Event()
    with Pool(1, "test") as pool:
        first = pool.submit(lambda: begun.set() or wait_until(lambda: pool._closed) or "done")
        second = pool.submit(abs, -1)
        assert begun.wait(PATIENCE)
    assert (first.result(0), second.cancelled()) == ("done", True)
    assert "shufcache-test" not in {thread.name for thread in threading.enumerate()}
    with pytest.raises(RuntimeError, match="cannot go on"):
        pool.submit(abs, -1)


def test_a_thread_group_is_not_waited_for_by_the_group_beside_it():
    one, other, release = ThreadGroup("one"), ThreadGroup("other"), threading.Event()
    blocked = one.thread(release.wait)
    ending = other.thread(lambda: one.wait_for(blocked) or release.set())
    blocked.start(), ending.start()
    assert release.wait(PATIENCE)


def test_a_dropped_pass_can_be_collected_on_the_thread_that_plans_its_reads(tmp_path, cold, monkeypatch):
    data = sc.cache(range(100_000), tmp_path, memory_budget="1MB").adapt()
    dropped, waiting, blocks = threading.Event(), threading.Event(), []
    permute = order.permute

    def collecting(*arguments):
        blocks.append(arguments)
        if len(blocks) == 10:
            waiting.set(), dropped.wait(PATIENCE), gc.collect()
        return permute(*arguments)

    monkeypatch.setattr(order, "permute", collecting)
    gc.disable()
    try:
        cycle = [iter(data.prefetch(50_000))]
        cycle.append(cycle)
        next(cycle[0])
        assert waiting.wait(PATIENCE)
        del cycle
        dropped.set()
        wait_until(lambda: not any(thread.name.startswith("shufcache-") for thread in threading.enumerate()))
    finally:
        gc.enable()
