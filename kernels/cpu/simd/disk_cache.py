"""Keeping compiled kernels on disk, in numba's own cache folders."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...._compat import private
from .target import CPU_NAME, FEATURES

_CFunc = private("numba.core.ccallback:CFunc")
_FunctionCache = private("numba.core.caching:FunctionCache")


class _CacheByName(_FunctionCache):  # type: ignore[misc, valid-type]
    """numba's own key hashes a closure's cells, and an intrinsic in one gets a new identity in each process."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature


def compile_cached(function: Callable[..., None], variant: str, signature: Any, options: dict[str, Any]) -> Any:
    """Load a C function from the cache, or else compile and store it."""
    # numba names the files after the function, and watches only the source file that defines it.
    function.__qualname__ = f"{function.__name__}{variant}_{_sources_id()}_{_digest(CPU_NAME + FEATURES)}"
    compiled = _CFunc(function, (signature.args, signature.return_type), locals={}, options=options)
    compiled._cache = cache = _CacheByName(function)
    try:
        compiled.compile()
    except Exception:  # a damaged pickle in the cache can raise anything
        cache.flush()
        compiled.compile()
    _remove_stale_files(Path(cache.cache_path))
    return compiled


@functools.cache
def _sources_id() -> str:
    """A hash of every source file that compiled code depends on."""
    cpu = Path(__file__).parents[1]
    paths = sorted([*cpu.rglob("*.py"), *cpu.parent.glob("*.py")])
    return _digest("".join(path.read_text(encoding="utf-8") for path in paths))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _remove_stale_files(folder: Path) -> None:
    """Remove what other sources left. Files for other processors stay, since machines may share the folder."""
    for path in folder.glob("*.nb[ic]"):
        if _sources_id() not in path.name:
            with contextlib.suppress(OSError):
                path.unlink()
