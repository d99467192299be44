"""Chat and DPO beside TRL's trainers, on the templates of several families. A step has all the rows, in any order."""

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from raytrain.pipeline.plan import make_plan
from tests.rigs import corpora, templates
from tests.rigs.project import losses, run

FAMILIES = ["smollm2", "qwen2_5", "llama3", "gemma", "phi3"]
STEPS, ROWS, RATE = 3, 6, 1e-2
TRAIN = {"steps": STEPS, "batch_size": ROWS, "micro_batch": 4, "lr": RATE, "schedule": "constant", "warmup": 0}


def trained_by_trl(kind, folder, rows, **settings):
    trainer_class, config_class = getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config")
    same = {"max_steps": STEPS, "per_device_train_batch_size": ROWS, "learning_rate": RATE, "weight_decay": 0}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    config = config_class(str(folder / "trl"), lr_scheduler_type="constant", logging_steps=1, **same | plain | settings)
    trainer = trainer_class(
        model=transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    trainer.train()
    return trainer.train_dataset, [line["loss"] for line in trainer.state.log_history if "loss" in line]


def ours(project, task, folder, rows):
    job = project.job(task, [rows], train=TRAIN | {"weight_decay": 0}, data__max_length=512)
    job = job.model_copy(update={"model": str(folder)})
    run(job)
    return make_plan(job).data.open()["train"].take(range(len(rows))), losses(job)


@pytest.mark.parametrize("family", FAMILIES)
def test_chat(project, family):
    folder, rows = templates.model_of(family, project.folder / family), corpora.chats(ROWS)
    theirs, expected = trained_by_trl("SFT", folder, rows, assistant_only_loss=True)
    examples, found = ours(project, "chat", folder, rows)
    assert [each["input_ids"].tolist() for each in examples] == list(theirs["input_ids"])
    assert [np.where(each["learnt"], each["input_ids"], -100).tolist() for each in examples] == list(theirs["labels"])
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_dpo(project, family):
    folder = templates.model_of(family, project.folder / family)
    rows = [
        {"prompt": chat["messages"][:-1]}
        | {side: [{"role": "assistant", "content": pair[side]}] for side in ("chosen", "rejected")}
        for chat, pair in zip(corpora.chats(ROWS), corpora.preferences(ROWS), strict=True)
    ]
    theirs, expected = trained_by_trl("DPO", folder, rows, beta=0.1)
    examples, found = ours(project, "preference", folder, rows)
    for example, row in zip(examples, theirs, strict=True):
        prompt, chosen, rejected = (row[f"{part}_ids"] for part in ("prompt", "chosen", "rejected"))
        assert example["input_ids"].tolist() == prompt + chosen + prompt + rejected
        assert example["input_ids"][example["learnt"] > 0].tolist() == chosen + rejected
    assert found == pytest.approx(expected, abs=1e-4) and found[-1] < found[0] == pytest.approx(np.log(2), abs=1e-5)
