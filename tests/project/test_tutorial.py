"""The tutorial's commands, run as they are written, print what the page shows."""

import re
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from raytrain.process import free_port
from tests.rigs.background import Command

pytestmark = pytest.mark.own_cluster

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "tutorial.md").read_text()
LABELS = "assignment|confidentiality|governing law|liability|payment|termination"


def shape_of(line):
    """A line without what depends on the model, which here is a tiny stand-in under the name of the real one."""
    line = re.sub(rf'"({LABELS})"', "LABEL", line)
    line = re.sub(r"\d[\d,]*(\.\d+)?[kKM]?", "N", line)
    return re.sub(r"─+", "─", " ".join(line.split()))


def assert_shows(output, shown):
    printed = iter(map(shape_of, output.splitlines()))
    for line in shown.splitlines():
        if line.strip() not in ("", "..."):
            assert shape_of(line) in printed, f"{line!r} is not in, or is out of order in:\n{output}"


def test_from_a_csv_file_to_a_served_model(tmp_path, models):
    folder = tmp_path / "tutorial"
    shutil.copytree(ROOT / "jobs" / "sample", tmp_path / "jobs" / "sample")
    shutil.copytree(models["bert"], folder / "google" / "bert_uncased_L-2_H-128_A-2")
    page = PAGE.replace("/home/you/raytrain/tutorial", str(folder)).replace("8000", str(free_port()))
    for name, content in re.findall(r"Save this as `(.+?)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (folder / name).write_text(content)
    sessions = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    steps = [step.split("\n", 1) for step in re.split(r"^\$ ", sessions, flags=re.MULTILINE)[1:]]
    assert len(steps) == 9
    environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "COLUMNS": "300", "no_proxy": "127.0.0.1"}

    with ExitStack() as stack:
        for line, shown in steps:
            command = stack.enter_context(Command("bash", "-c", f"exec {line}", folder=folder, **environment))
            if line.startswith("raytrain serve"):
                server = command
                server.until(lambda server=server: "Ctrl-C stops" in server.output)
            else:
                command.ends_with(0)
            assert_shows(command.output, shown)
        server.process.send_signal(signal.SIGINT)
        server.ends_with(0)
