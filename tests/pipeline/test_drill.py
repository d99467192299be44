import re
import sys

import pytest

from tests.rigs.background import Command
from tests.rigs.scripted import scripted


@pytest.mark.own_cluster
def test_the_drill_kills_a_node_and_shows_the_same_weights(project):
    slow = project.write("slow", "")
    file = project.job_file(scripted(project.job(train__steps=300), slow_while=str(slow)))
    with Command(
        sys.executable, "-m", "raytrain", "drill", file, "--kills=1", "--every=0", folder=project.folder
    ) as drill:
        drill.until(lambda: "was lost" in drill.output)
        slow.unlink()
        output = drill.ends_with(0)
        assert not drill.survivors()
    assert re.search(r"nodes killed +0 +1\b", output) and re.search(r"steps redone +0 +0\b", output)
    assert "The two models are the same, byte for byte." in output
