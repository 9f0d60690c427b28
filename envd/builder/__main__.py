import fcntl
import os
import struct
import sys

import msgspec

from envd import build_tasks as tasks
from envd.builder import Failed
from envd.errors import Refusal, as_failure, printable

_EXT4_RESIZE = 0x40086610
_BLOCK_BYTES = 4096


def perform(task: tasks.Task) -> tasks.Outcome:
    # Imported late, since under emulation each of these takes about a second.
    if isinstance(task, tasks.Pull):
        from envd.builder.images import pull

        return tasks.Outcome(variables=pull(task))
    if isinstance(task, tasks.AddUser):
        from envd.builder.users import find_or_add

        return tasks.Outcome(user=find_or_add(task.name))
    if isinstance(task, tasks.Copy):
        from envd.builder.copying import copy

        copy(task, sys.stdin.buffer)
    else:
        root = os.open("/", os.O_RDONLY)
        fcntl.ioctl(root, _EXT4_RESIZE, struct.pack("Q", task.size // _BLOCK_BYTES))
    return tasks.Outcome()


if __name__ == "__main__":
    try:
        outcome = perform(msgspec.json.Decoder(tasks.Task).decode(sys.stdin.buffer.readline()))
    except Failed as failure:
        outcome = tasks.Outcome(printable(str(failure)))
    except (OSError, Refusal) as error:
        outcome = tasks.Outcome(as_failure(error).message)
    sys.stdout.buffer.write(msgspec.json.encode(outcome))
