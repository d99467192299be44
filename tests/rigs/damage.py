"""What a power cut, a full disk or a hasty clean-up does to a file."""

import os

HARM = {
    "cut": lambda file: os.truncate(file, file.stat().st_size // 2 - 1),
    "emptied": lambda file: file.write_bytes(b""),
    "nuls": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "deleted": lambda file: file.unlink(),
}


def flip_the_middle(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
