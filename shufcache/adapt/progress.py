"""The progress bar."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def _is_watched() -> bool:
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    try:
        return in_notebook or sys.stderr.isatty()
    except (AttributeError, ValueError):  # stderr is None, closed, or a logger's stand-in that can only write
        return False


@contextmanager
def progress_bar(
    show: bool | None, label: str, unit: str, total: int | None, start: int = 0
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with the amount done so far."""
    if not (_is_watched() if show is None else show):
        yield lambda done: None
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a notebook without widgets gets a text bar, which needs no remark
        from tqdm.auto import tqdm

    with tqdm(desc=label, unit=unit, total=total, initial=start, unit_scale=True, dynamic_ncols=True) as bar:
        yield lambda done: bar.update(done - bar.n)
