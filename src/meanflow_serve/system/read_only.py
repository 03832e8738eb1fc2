"""Detects downloads that failed because the destination directory is not writable."""

import errno

from meanflow_serve.errors import iter_exception_chain

HUB_CACHE_HINT = "The Hugging Face cache is not writable. Set HF_HOME to a writable directory."


def is_unwritable_path_error(error: BaseException) -> bool:
    """Returns whether `error`, or an exception in its chain, reports an unwritable path."""
    return any(
        isinstance(cause, OSError) and cause.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR)
        for cause in iter_exception_chain(error)
    )
