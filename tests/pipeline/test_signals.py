import signal

import pytest

from raytrain import Stopped
from raytrain.pipeline.signals import StopSignal


@pytest.mark.parametrize("error", [ImportError("initialization failed"), SystemExit(130)])
def test_a_signal_is_a_stop_whatever_a_library_makes_of_it(error):
    with pytest.raises(Stopped), StopSignal().handled(at_once=True):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            raise error from None
    with pytest.raises(type(error)), StopSignal().handled(at_once=True):
        raise error


def test_a_signal_that_one_stage_outran_stops_the_next_but_no_later_job():
    with StopSignal().handled(at_once=True):
        with StopSignal().handled(at_once=False):
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(Stopped), StopSignal().handled(at_once=True):
            pass
    with (later := StopSignal()).handled(at_once=True):
        assert not later.received()


def test_a_signal_after_a_request_to_stop_still_leaves_time_to_save():
    job, stage = StopSignal(), StopSignal()
    with job.handled(at_once=True), stage.handled(at_once=False):
        job.send()
        assert stage.received()
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
