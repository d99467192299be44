"""TensorBoard's records as bytes.

tensorboardX's own writers hand them to a thread. When that dies, as on a full disk, its queue blocks for ever.
"""

import math
import socket
import struct
import time
from collections.abc import Mapping
from typing import Any

FOLDER = "tensorboard"


def new_file_name() -> str:
    """TensorBoard reads a folder's files in the order of their names."""
    return f"{FOLDER}/events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"


def header() -> bytes:
    return record(file_version="brain.Event:2")


def restart(step: int) -> bytes:
    """This makes TensorBoard forget what it has read from that step on."""
    return record(step=step, session_log={"status": "START"})


def scalars(step: int, values: Mapping[str, float | None]) -> bytes:
    finite = {tag: value for tag, value in values.items() if value is not None and math.isfinite(value)}
    return record(step=step, summary={"value": [{"tag": tag, "simple_value": finite[tag]} for tag in finite]})


def record(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event  # `status` and `report` should not wait for this import
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(event))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, event))
