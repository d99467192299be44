import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from raytrain import InputError
from raytrain.runs.lease import Lease
from raytrain.storage import locate

HOLDER = """
import sys
from raytrain.storage import locate
from raytrain.runs.lease import Lease
with Lease(locate(sys.argv[1]), expiry=1) as lease:
    print("held", flush=True)
    sys.stdin.readline()
    lease.check()
"""


@pytest.fixture(params=["disk", "s3"])
def run(request, tmp_path):
    return locate(tmp_path if request.param == "disk" else request.getfixturevalue("bucket"))


@pytest.fixture
def holder(run):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, str(run)], text=True, **pipes) as process:
        assert process.stdout.readline() == "held\n"
        yield process
        process.kill()


def test_a_second_live_driver_is_refused_until_the_first_lets_go(run):
    with Lease(run, expiry=1), pytest.raises(InputError, match=f"being run by process {os.getpid()}"):
        Lease(run).__enter__()
    with Lease(run, on_wait=pytest.fail) as lease:
        lease.check()


def test_a_driver_that_died_on_this_machine_is_not_waited_for(run, holder):
    holder.kill()
    holder.wait()
    waits = []
    with Lease(run, on_wait=waits.append):
        assert not waits


def test_a_frozen_driver_loses_the_run_and_cannot_write_when_it_wakes(run, holder):
    holder.send_signal(signal.SIGSTOP)
    with Lease(run, expiry=1):
        holder.send_signal(signal.SIGCONT)
        assert "Another driver took over" in holder.communicate("\n")[1]


def test_of_several_drivers_at_once_one_wins(run):
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(Lease(run).__enter__) for _ in range(4)]
    [winner] = [attempt.result() for attempt in attempts if not attempt.exception()]
    winner.__exit__()
    assert sum(isinstance(attempt.exception(), InputError) for attempt in attempts) == 3
