"""A queue with no Ray: the real scheduler, in simulated time, on a cluster that a test controls."""

import itertools
import time
from contextlib import contextmanager

import raytrain
from raytrain.cluster.capacity import Capacity, NodeType
from raytrain.cluster.grant import Need
from raytrain.cluster.jobs_api import ClusterUnreachable
from raytrain.config.loading import JobTree
from raytrain.config.paths import Machine
from raytrain.runs.layout import SUBMISSION
from raytrain.runs.lease import Lease
from raytrain.service import cluster_view
from raytrain.service.allocator import Resources
from raytrain.service.attempts import last_attempt
from raytrain.service.cluster_view import ClusterView
from raytrain.service.queue import Queue
from raytrain.service.scheduler import Policy, Scheduler
from raytrain.service.submission import Definition, StoredTree, Submission
from raytrain.service.webhooks import Outbox


def enqueue(storage, name, workers=(1, 1), owner="legal", priority=0, webhook=None, **need):
    """Queue a run that has only a need, as `submit` would after its check."""
    tree = StoredTree.of(JobTree({"name": name}, "job.yaml", storage.path or storage.fetch(), {}))
    definition = Definition(kind="run", file=tree, machine=Machine())
    keys = {"owner": owner, "priority": priority, "time": time.time(), "webhook": webhook}
    Submission(need=Need(*workers, **need), definition=definition, **keys).write(storage / name / SUBMISSION)
    Queue(storage).enter(name, owner, priority)


def listed(storage):
    return {run.name: run for run in raytrain.list_runs(str(storage))}


class Jobs:
    """What `JobsApi` answers. `tests/service/test_on_ray.py` holds the real one to the same answers."""

    url = "http://127.0.0.1:8265"

    def __init__(self):
        self.statuses, self.reachable = {}, True

    def start(self, job, module, arguments, metadata):
        assert self.status(job) is None
        self.statuses[job] = "RUNNING"

    def status(self, job):
        if not self.reachable:
            raise ClusterUnreachable(f"{self.url} does not answer.")
        return self.statuses.get(job)

    def last_words(self, job):
        return "Its process was killed by signal 9."

    def stop(self, job):
        self.statuses[job] = "STOPPED"


class Team:
    def __init__(self, storage, policy, outbox, say, nodes):
        self.storage, self.queue, self.jobs, self.now = storage, Queue(storage), Jobs(), 0.0
        self.nodes, self.holdings, self.growth, self.silent = nodes, [], "none", set()
        self._parts = policy, outbox, say
        self._beats = itertools.count(1)
        self.restart()

    def restart(self):
        self.scheduler = Scheduler(self.queue, self.jobs, *self._parts)

    def run(self, seconds=6, every=1):
        """Let time pass, with the agent and the drivers sending their heartbeats. Return the grants."""
        for _ in range(round(seconds / every)):
            self.now += every
            kinds = tuple(NodeType({"CPU": node.cpus, "GPU": node.gpus}, 1) for node in self.nodes.values())
            view = {"nodes": self.nodes, "holdings": self.holdings, "capacity": Capacity(self.growth, kinds)}
            ClusterView(agent=self.queue.state().agent, time=self.now, **view).write(
                self.queue.folder / cluster_view.FILE
            )
            for name in self.drivers().keys() - self.silent:
                self.report(name, heartbeat=next(self._beats))
            self.scheduler.tick(self.now)
        return {name: each.workers for name, each in self.queue.state().runs.items()}

    def drivers(self):
        """The number of each run's live attempt."""
        attempts = {name: last_attempt(self.storage / name) for name in self.storage.folders()}
        live = (name for name, each in attempts.items() if each and self.jobs.statuses.get(each.job) == "RUNNING")
        return {name: attempts[name].number for name in live}

    def report(self, name, **values):
        last_attempt(self.storage / name).changed(**values).store(self.storage / name)

    def end(self, name, ending=None, status="FAILED", **values):
        """End a driver. With no `ending`, it dies without a word."""
        self.jobs.statuses[last_attempt(self.storage / name).job] = status
        if ending:
            self.report(name, ending=ending, ended=time.time(), **values)


@contextmanager
def team_on(storage, slots=2, **policy):
    said = []
    policy = Policy(**policy)
    with Lease(Queue(storage).folder), Outbox(Queue(storage), policy.webhook, said.append) as outbox:
        team = Team(storage, policy, outbox, said.append, {"node": Resources(slots)})
        team.said = said
        yield team
