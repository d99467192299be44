import pickle

import pytest

from raytrain.cluster import worker_env
from raytrain.kernels.switch import VARIABLE, kernels_are_on


@pytest.mark.parametrize(("on_the_driver", "on_the_node"), [("off", ""), ("", "off")])
def test_a_worker_follows_the_drivers_switch_for_the_kernels(on_the_driver, on_the_node, monkeypatch):
    for name in ("collect_less_often", "use_large_pages"):
        monkeypatch.setattr(worker_env, name, lambda: None)
    monkeypatch.setenv(VARIABLE, on_the_driver)
    sent = pickle.dumps(worker_env.WorkerEnv.capture("", own_task=False))
    monkeypatch.setenv(VARIABLE, on_the_node)
    pickle.loads(sent).apply()
    assert kernels_are_on() == (on_the_driver != "off")
