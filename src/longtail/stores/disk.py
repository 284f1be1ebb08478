"""What SSD folders, checkpoints and runs need of the file system."""

import errno
import os
import sys
from pathlib import Path

# What a file system or a file manager puts in a folder that its owner sees as empty.
LITTER = ("lost+found", ".DS_Store")


def sync_and_close(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    windows = sys.platform == "win32"
    if windows and path.is_dir():
        return
    try:
        sync_and_close(os.open(path, os.O_RDWR if windows else os.O_RDONLY))
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
