"""The peer: BERT-Tiny under DDP in an elastic `TorchTrainer`, which resumes from its last reported checkpoint."""

import itertools
import json
import os
import random
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.rig import BERT_TINY, wait_until

SAVE_EVERY = 50
# The local cluster is leaner than Ray's own, so the defaults are put back.
DEFAULTS = {
    "RAY_health_check_period_ms": "3000",
    "RAY_health_check_initial_delay_ms": "5000",
    "RAY_enable_worker_prestart": "1",
}
TUNED = {
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
    "RAY_enable_worker_prestart": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "5",
}


def train(settings: dict[str, Any]) -> None:
    import ray.train.torch
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    began, context = time.time(), ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    rows, labels = settings["rows"], sorted({row["label"] for row in settings["rows"]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(settings["model"], num_labels=len(labels))
    optimizer, done = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            model.load_state_dict(load_file(f"{folder}/weights"))
            moments = load_file(f"{folder}/adam")
        for number, parameter in enumerate(model.parameters()):
            optimizer.state[parameter] = {key: moments[f"{number}.{key}"] for key in ("step", "exp_avg", "exp_avg_sq")}
        done = int(moments["0.step"])
    parallel = ray.train.torch.prepare_model(model.train())
    for step in itertools.count(done + 1):
        mine = random.Random(step).sample(rows, 32)[rank::size]
        inputs = tokenizer([row["text"] for row in mine], truncation=True, max_length=128, padding=True)
        answers = torch.tensor([labels.index(row["label"]) for row in mine])
        parallel(**inputs.convert_to_tensors("pt"), labels=answers).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            with Path(settings["log"]).open("a") as log:
                print(json.dumps({"step": step, "time": time.time(), "workers": size, "began": began}), file=log)
        if step % SAVE_EVERY == 0:
            with tempfile.TemporaryDirectory() as folder:
                if rank == 0:
                    states = optimizer.state_dict()["state"]
                    save_file(model.state_dict(), f"{folder}/weights")
                    save_file({f"{n}.{key}": states[n][key] for n in states for key in states[n]}, f"{folder}/adam")
                ray.train.report({}, ray.train.Checkpoint.from_directory(folder) if rank == 0 else None)


class Run:
    def __init__(self, data: Path, storage: Path, tuned: bool) -> None:
        """Make it before the cluster, which takes its settings from the environment."""
        os.environ.update(TUNED if tuned else DEFAULTS)
        self._data, self._storage, self._tuned, self._log = data, storage, tuned, storage / "steps.jsonl"
        self._log.touch()

    def start(self) -> None:
        from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        from raytrain.models.hf import find_folder

        rows = [json.loads(line) for line in (self._data / "train.jsonl").read_text().splitlines()]
        settings = {"rows": rows, "model": str(find_folder(BERT_TINY, weights=True)), "log": str(self._log)}
        resizing = {"elastic_resize_monitor_interval_s": 5} if self._tuned else {}
        keeping = {"checkpoint_config": CheckpointConfig(2), "failure_config": FailureConfig(max_failures=-1)}
        trainer = TorchTrainer(
            train,
            train_loop_config=settings,
            scaling_config=ScalingConfig(num_workers=(1, 2), **resizing),
            run_config=RunConfig(storage_path=str(self._storage), **keeping),
        )
        threading.Thread(target=trainer.fit, daemon=True).start()

    def workers(self) -> int:
        """How many have just made a step."""
        if time.time() - self._log.stat().st_mtime > 1.5:
            return 0
        return next((line["workers"] for line in self._steps(last=1)), 0)

    def wait_for_steps(self, workers: int) -> None:
        wait_until(lambda: self.workers() == workers)
        time.sleep(3)

    def stalls_after(self, kills: list[float]) -> list[float]:
        steps = self._steps()
        return [next(line["time"] for line in steps if line["began"] > kill) - kill for kill in kills]

    def steps_redone(self) -> int:
        steps = [line["step"] for line in self._steps()]
        return len(steps) - len(set(steps))

    def _steps(self, last: int = 0) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1][-last:]]
