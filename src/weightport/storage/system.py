"""The calls that differ between Linux, macOS and Windows."""

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

MAX_BUFFERS = 1024  # IOV_MAX on Linux and macOS.
O_BINARY = getattr(os, "O_BINARY", 0)

_HUGE_PAGES_FROM = 4 << 20
_SPARE_DESCRIPTORS = 64
_seek_lock = threading.Lock()


def open_for_reading(path: Path) -> int:
    """A descriptor that may be held for long. macOS allows 256 at first, fewer than some models have shards."""
    fd = os.open(path, os.O_RDONLY | O_BINARY)
    if fd >= _SPARE_DESCRIPTORS and sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft - _SPARE_DESCRIPTORS <= fd < soft:
            with contextlib.suppress(ValueError, OSError):  # At the system's own limit, the next open says so.
                resource.setrlimit(resource.RLIMIT_NOFILE, (2 * soft if hard < 0 else min(2 * soft, hard), hard))
    return fd


def read_at(fd: int, buffers: Sequence[memoryview], offset: int) -> int:
    """Read into consecutive buffers; the count may fall short. Not a memory map, which a truncation turns fatal."""
    if hasattr(os, "preadv"):
        return os.preadv(fd, buffers, offset)
    with _seek_lock, open(fd, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(next(filter(len, buffers), buffers[0])) or 0


def write_at(fd: int, data: memoryview, offset: int) -> int:
    """Write at an offset; the count may fall short."""
    if hasattr(os, "pwrite"):
        return os.pwrite(fd, data, offset)
    with _seek_lock:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, data)


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Send written bytes to the disk now, so that the closing sync finds little left to do."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)


def prefer_huge_pages(address: int, size: int) -> None:
    """Make the first writes to large fresh memory cheaper. NumPy does this for its own arrays; torch and MLX do not."""
    if sys.platform == "linux" and size >= _HUGE_PAGES_FROM:
        import ctypes
        import mmap

        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)


def sync_file(fd: int) -> None:
    os.fsync(fd)
    if sys.platform == "darwin":
        import fcntl

        # There fsync stops at the drive's cache. Network volumes refuse the stronger call.
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` durable. Windows and some network file systems have no such call."""
    if sys.platform == "win32":
        return
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(fd)


def lock(fd: int) -> None:
    """Wait for an exclusive lock, which ends with the descriptor or the process."""
    if sys.platform == "win32":
        import msvcrt

        while True:
            try:
                return msvcrt.locking(fd, msvcrt.LK_LOCK, 1)
            except OSError as error:
                if error.errno != errno.EDEADLOCK:  # Its way to say that ten seconds have passed.
                    raise
    else:
        import fcntl

        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
        except OSError as error:
            # Some cluster file systems are mounted without locks, and users must still be able to save there.
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise


def unlock(fd: int) -> None:
    """Closing is not enough where a child, such as a data loader, was forked meanwhile and shares the descriptor."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)
