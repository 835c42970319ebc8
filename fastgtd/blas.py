"""Keep linear algebra on one thread."""

from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (it brings a BLAS of its own)

    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[object]:
    """A threaded BLAS rounds by its number of threads, and a row must not depend on the machine's cores."""
    return _blas().limit(limits=1)
