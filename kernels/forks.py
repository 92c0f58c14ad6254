"""Keeping kernels usable across `os.fork`. This is imported with qtensor, long before the first kernel may be."""

import os
import threading

# Held while a backend is imported or a kernel is compiled. A fork waits for it, because the child would inherit the
# locks of the importer and the compiler without the thread that releases them.
compile_lock = threading.RLock()

# A child inherits OpenMP's record of its threads but not the threads, and would wait for them forever.
is_forked = False


def _in_child() -> None:
    global is_forked
    is_forked = True
    compile_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=_in_child)
