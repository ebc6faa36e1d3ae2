"""Give the C heap's free pages back to the system."""

from __future__ import annotations

import ctypes
from contextlib import suppress


def release_free_pages() -> None:
    """A trace's small objects settle in the holes that freed gradients leave in glibc's heap.

    New gradients then no longer fit there, and the holes would count toward the peak.
    """
    with suppress(OSError, AttributeError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
