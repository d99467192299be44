"""Replicas of several workers, on real Ray nodes."""

import pytest

from raytrain.cluster.connection import attached
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.cluster.local.fault_injector import worker_on
from raytrain.cluster.local.node_supervisor import processes_of
from tests.rigs.background import RayRun
from tests.rigs.project import assert_undisturbed, events, sizes
from tests.rigs.scripted import scripted


@pytest.mark.own_cluster
@pytest.mark.trial
def test_a_replica_of_two_is_lost_and_replaced_as_a_whole(project):
    slow = project.write("slow", "")
    job = project.job(train__steps=400, train__exact=True, cluster={"workers": [2, 4], "replica": 2})
    job = scripted(job, slow_while=str(slow))
    with LocalCluster(cpus=0) as cluster, attached(cluster.address):
        nodes = [cluster.add_node(cpus=2) for _ in range(2)]
        with RayRun(job) as running:
            running.steps_on(4)
            titles = [" ".join(each.cmdline()) for node in cluster.nodes for each in processes_of(node.process.pid)]
            assert sum("ray::TrainController" in title for title in titles) == 2
            assert not [title for title in titles if "SynchronizationActor" in title]
            worker_on(nodes[0]).kill()
            running.steps_on(2)
            running.steps_on(4)
            slow.unlink()
            result = running.future.result()
    assert 2 in sizes(job)[sizes(job).index(4) :] and sizes(job)[-1] == 4
    assert len({line["node"] for line in events(job, "lost", "left")}) == 1 and not events(job, "resumed")
    assert_undisturbed(job, result)
