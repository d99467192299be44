"""Events and steps, as objects and as lines."""

import json
from pathlib import Path

import pytest

from raytrain.runs import events
from raytrain.runs.logs import read_events, read_steps
from raytrain.runs.result import FinalScores, RunSummary
from raytrain.storage import locate

STORED = Path(__file__).parents[1] / "release" / "stored"
AT = {"time": 1.5, "step": 3}
WORKER = {"worker": "a", "node": "n"}


def test_every_line_of_the_first_release_is_written_back_as_it_was():
    lines = [line for file in STORED.rglob("*s.jsonl") for line in file.read_text().splitlines()]
    entries = [events.parse_entry(json.loads(line)) for line in lines]
    assert len(lines) > 50 and [json.dumps(entry.to_json()) for entry in entries] == lines
    assert not any(isinstance(entry, events.UnknownEvent) for entry in entries)


@pytest.mark.parametrize(
    "keys",
    [
        {"event": "joined", **WORKER, "workers": 2, "founding": False},
        {"event": "lost", **WORKER},
        {"event": "left", "workers": 2},
        {"event": "restarted", "workers": 2},
        {"event": "hung", **WORKER, "seconds": 0},
        {"event": "error", **WORKER, "error": "E"},
        {"event": "dropped", **WORKER, "error": "E"},
        {"event": "cannot_connect", "workers": 2, "reason": "r"},
        {"event": "diverged", "cause": "audit", "nodes": ["n"], "outvoted": False, "went_back": True},
        {"event": "avoided", "node": "n", "reason": "r"},
        {"event": "spike", "loss": 9.0, "usual": 1.0, "skipped": False},
        {"event": "resumed", "damaged": {}, "redone": 0, "totals": {"step": 3}},
        {"event": "failed", "message": ""},
        {"event": "killed"},
        {"event": "injected", "fault": "hang"},
    ],
    ids=lambda keys: keys["event"],
)
def test_each_kind_has_a_class_and_keeps_its_keys_in_order(keys):
    event = events.parse_event(AT | keys)
    assert event.kind == keys["event"] and json.dumps(event.to_json()) == json.dumps(AT | keys)


def test_unknown_kinds_unknown_keys_and_damage_are_read_past(tmp_path):
    lines = [AT | {"event": "eclipse", "kind": 1}, AT | {"event": "lost", "kind": 1}, {"step": "x"}, {"step": 4}]
    for name in ("events", "metrics"):
        (tmp_path / f"{name}.jsonl").write_text("{\n" + "".join(json.dumps(line) + "\n" for line in lines))
    eclipse, lost, nameless = read_events(locate(tmp_path))
    assert (eclipse.to_json(), lost, nameless.step) == (lines[0], events.WorkerLost(**AT), 4)
    assert [metrics.step for metrics in read_steps(locate(tmp_path))] == [3, 3, 4]


def test_what_workers_hand_each_other_survives_json():
    scores = FinalScores(confusions={}, scale=None, lower_is_better=[], metrics={"dev": {}}, per_label={}, scoring="s")
    for entry in [
        events.GroupChanged(),
        events.StepMetrics(step=1, loss=float("inf"), skipped=True, ideal_seconds=0.0),
        events.OutputReady(step=2, draft="d", summary=RunSummary(steps=2, scores=scores)),
        events.OutputReady(draft="d", summary=RunSummary(details={"corpus": {}})),
    ]:
        assert events.parse_entry(json.loads(json.dumps(entry.to_json()))) == entry
