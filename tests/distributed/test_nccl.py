"""NCCL's life cycle on the simulated card, where a collective with a lost peer waits until it is aborted."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raytrain.distributed.process_group import AbortableProcessGroup, CollectiveAborted
from raytrain.distributed.rendezvous import RendezvousStore
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.training.engines.gradients import ExactGradients
from raytrain.training.loop import Trainer
from tests.rigs import nccl
from tests.rigs.card import simulated_card
from tests.rigs.project import assert_undisturbed, folder_of, run, sizes
from tests.rigs.servers import wait_for
from tests.rigs.threads import ThreadCluster, Worker, once, together, until_someone_joins

CARD = torch.device("cuda:0")


@pytest.fixture
def card():
    with simulated_card() as card:
        yield card


class View:
    def __init__(self):
        self.rendezvous, self.over = RendezvousStore("127.0.0.1"), threading.Event()

    def check(self):
        if self.over.is_set():
            raise CollectiveAborted("the view is over")

    def process_group(self):
        return AbortableProcessGroup("nccl", CARD, self.rendezvous.host, self.check)

    def connected(self):
        pair = [self.process_group(), self.process_group()]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda rank: pair[rank].connect(self.rendezvous.address, 1, rank, 2), range(2)))
        return pair


def test_a_peer_that_is_lost_while_nccl_connects_is_aborted(card):
    view = View()
    process_group = view.process_group()
    threading.Thread(target=lambda: (wait_for(lambda: card.groups and card.groups[0].works), view.over.set())).start()
    with pytest.raises(CollectiveAborted):
        process_group.connect(view.rendezvous.address, 1, rank=0, size=2)
    assert nccl.default_stream().query(), "the stream that trains did not wait for the connection"
    process_group.close(aborted=True)
    (group,) = card.groups
    assert group.ending == "aborted" and group.options.config.blocking == 0


def test_an_abort_needs_no_help_from_the_worker_and_is_not_taken_for_success(card):
    view = View()
    process_group, _ = view.connected()
    call = process_group.all_reduce_async(torch.ones(4, device=CARD))
    call.result(30)
    view.over.set()
    wait_for(lambda: all(group.ending == "aborted" for group in card.groups))
    view.over.clear()
    with pytest.raises(CollectiveAborted, match="aborted"):
        process_group.wait_for([call])


def test_buckets_are_queued_and_waited_for_once_and_a_clean_end_shuts_down(card):
    pair = View().connected()
    buckets = [[torch.full([4], rank + 1.0, device=CARD) for _ in range(8)] for rank in range(2)]
    card.waits.clear()
    first = [pair[0].all_reduce_async(bucket) for bucket in buckets[0]]
    for call in first:
        call.result(30)  # although the peer has sent nothing yet
    second = [pair[1].all_reduce_async(bucket) for bucket in buckets[1]]
    for process_group, calls in zip(pair, (first, second), strict=True):
        process_group.wait_for(calls)
    assert card.waits.total() == 2 and all(bucket.tolist() == [3] * 4 for own in buckets for bucket in own)
    for process_group in pair:
        process_group.close()
    wait_for(lambda: all(group.ending == "shut down" for group in card.groups))


def test_a_kill_and_a_join_over_nccl_keep_the_bytes_and_the_gradients_buffer(project, card, monkeypatch):
    buffers, allocate = [], ExactGradients._allocate_sums
    monkeypatch.setattr(ExactGradients, "_allocate_sums", lambda self: buffers.append(allocate(self)))
    job = project.job(rows=(24, 4), train__steps=8, train__exact=True, cluster={"workers": [1, 2], "audit": 0.2})
    script = together(once("before exchange", Worker.die, 0, step=2), until_someone_joins(5))
    result = run(job, launcher=ThreadCluster(2, script, device=CARD))
    assert sizes(job) == [2, 1, 2] and len(buffers) == 3, "one for each worker"
    assert "aborted" in {group.ending for group in card.groups}
    assert_undisturbed(job, result)


@pytest.mark.parametrize(("first_has_bf16", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_auto_precision_is_chosen_once_whatever_cards_come_later(project, first_has_bf16, expected):
    run_spec, chosen = materialize(make_plan(job := project.job()))[0], []
    for bf16 in (first_has_bf16, not first_has_bf16):
        with simulated_card(bf16):
            engine = Trainer(run_spec, CARD).state.engine
            with engine.autocast():
                chosen.append(torch.get_autocast_dtype("cuda"))
    assert chosen == [expected] * 2 and (folder_of(job) / "precision.txt").exists()
