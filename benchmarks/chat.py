"""Tokens per second of LoRA on conversations: raytrain beside TRL's SFTTrainer, in fp32, with no recomputation."""

import json
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import typer

from benchmarks.rig import SMOLLM, apart, run_here, scratch, with_large_pages

BATCH, RANK, RATE = 8, 8, 1e-4
TRL = {
    "TRL": {"per_device_train_batch_size": BATCH},
    "TRL, packed": {"per_device_train_batch_size": 1, "packing": True, "max_length": 1088},
}
"""A packed row has about as many tokens as a batch."""


def ours(file: Path, storage: Path, name: str) -> float:
    train = {"epochs": 1, "batch_size": BATCH, "micro_batch": BATCH, "lr": RATE}
    keys = {"task": "chat", "model": SMOLLM, "data": {"train": str(file)}, "lora": {"rank": RANK}, "train": train}
    run_here(storage, name, keys)
    steps = [json.loads(line) for line in (storage / name / "metrics.jsonl").read_text().splitlines()]
    return sum(step["tokens"] for step in steps[1:]) / (steps[-1]["time"] - steps[0]["time"])


def theirs(file: Path, storage: Path, settings: dict[str, Any]) -> float:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    ends: list[tuple[float, float]] = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if "loss" in logs:
                ends.append((time.time(), logs["num_tokens"]))

    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    same = {"num_train_epochs": 1, "learning_rate": RATE, "assistant_only_loss": True, "logging_steps": 1}
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32),
        trl.SFTConfig(str(storage / "trl"), disable_tqdm=True, **plain | same | settings),
        train_dataset=datasets.Dataset.from_list(list(map(json.loads, file.read_text().splitlines()))),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return (ends[-1][1] - ends[0][1]) / (ends[-1][0] - ends[0][0])


def main(chatdoctor: Path, conversations: int = 48, rounds: int = 2) -> None:
    """CHATDOCTOR is chatdoctor5k.json. Padding is not counted, and neither is the first step."""
    records = json.loads(chatdoctor.read_text())
    speeds = defaultdict(list)
    with scratch() as folder:
        storage, file = Path(folder), Path(folder, "train.jsonl")
        with file.open("w") as lines:
            for each in records[:: len(records) // conversations][:conversations]:
                turns = {"user": f"{each['instruction']}\n\n{each['input']}", "assistant": each["output"]}
                print(json.dumps({"messages": [{"role": k, "content": v} for k, v in turns.items()]}), file=lines)
        for number in range(rounds):
            speeds["raytrain"].append(with_large_pages(ours, file, storage, f"ours-{number}"))
            for name, settings in TRL.items():
                speeds[name].append(apart(theirs, file, storage, settings))
    for name, found in speeds.items():
        ratio = statistics.fmean(speeds["raytrain"]) / statistics.fmean(found)
        print(f"{name}: {', '.join(f'{each:.0f}' for each in found)} tokens/s; raytrain has {ratio:.2f} times that")


if __name__ == "__main__":
    typer.run(main)
