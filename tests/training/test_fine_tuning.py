"""ULMFiT's three methods, and LoRA."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load, load_file

import raytrain
from raytrain import InputError, Stopped
from raytrain.config.train import Train
from raytrain.data.samplers import ShuffleSampler
from raytrain.training.optim.param_groups import depths_of
from raytrain.training.optim.schedules import learning_rate
from tests.rigs import corpora
from tests.rigs.project import assert_undisturbed, changed, events, folder_of, losses, run, sizes, weights
from tests.rigs.threads import ThreadCluster, Worker, once, until_someone_joins

ULMFIT = {"schedule": "slanted_triangular", "warmup": 0.25, "layer_decay": 2.6, "unfreeze": 2}
TWO_LAYERS = {"num_hidden_layers": 2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def test_the_slanted_triangle_is_the_papers():
    """Our rise counts from 1 and our fall from 0, so the peak lasts two steps."""

    def published(t, cut=10, share=0.1, ratio=32):
        p = t / cut if t < cut else 1 - (t - cut) / (cut * (1 / share - 1))
        return (1 + p * (ratio - 1)) / ratio

    found = [learning_rate(Train(lr=1, schedule="slanted_triangular", warmup=0.1), t, 100) for t in range(1, 101)]
    assert found == pytest.approx([published(t - (t > 10)) for t in range(1, 101)])


def test_an_encoder_decoder_thaws_from_the_decoders_last_layer(models):
    depths = depths_of(transformers.AutoModelForSeq2SeqLM.from_pretrained(models["bart"]))
    parts = ("decoder.layers.0.fc1", "encoder.layers.0.fc1", "decoder.layernorm_embedding", "shared")
    assert [depths[f"model.{part}.weight"] for part in parts] == [0, 1, 2, 2]


def test_layer_rates_and_unfreezing_are_those_of_a_plain_loop(project):
    rows = corpora.classification(24)
    start = run(project.job(rows=[rows], name="start", weights="random", config=TWO_LAYERS, train__steps=1)).model
    train = {"steps": 10, "batch_size": 8, "lr": 2e-2, "weight_decay": 0, "clip": 0, "eps": 1e-5} | ULMFIT
    job = changed(project.job(rows=[rows], train=train), model=start)
    run(job)

    model = transformers.AutoModelForSequenceClassification.from_pretrained(start)
    tokenizer, body = transformers.AutoTokenizer.from_pretrained(start), model.bert
    from_the_top = [torch.nn.ModuleList([model.classifier, body.pooler]), *body.encoder.layer[::-1], body.embeddings]
    optimizer = torch.optim.Adam([{"params": part.parameters()} for part in from_the_top], eps=1e-5)
    for step in range(1, 11):
        for depth, (part, group) in enumerate(zip(from_the_top, optimizer.param_groups, strict=True)):
            part.requires_grad_(depth < math.ceil(step / 2))
            group["lr"] = learning_rate(job.train, step, 10) / 2.6**depth
        batch = [rows[index] for index in ShuffleSampler(24, 8, 0).indices(step)]
        labels = torch.tensor([model.config.label2id[row["label"]] for row in batch])
        optimizer.zero_grad()
        model(**tokenizer([r["text"] for r in batch], padding=True, return_tensors="pt"), labels=labels).loss.backward()
        optimizer.step()
    torch.testing.assert_close(load(weights(job)), dict(model.state_dict()), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("classification", {f"train__{key}": value for key, value in ULMFIT.items()}),
        ("ner", {"lora": {"dropout": 0.1}}),
        ("translation", {"lora": {}, "train__unfreeze": 2, "train__parts": {"decoder": {"lr": 1e-2}}}),
    ],
    ids=["ulmfit", "lora", "both"],
)
def test_a_kill_and_a_stop_leave_no_trace(project, task, keys):
    job = project.job(task, (25, 3), train__steps=8, train__exact=True, cluster__workers=[1, 3], **keys)
    with pytest.raises(Stopped):
        run(job, launcher=ThreadCluster(3, once("work", Worker.die, step=1), stop_at=3))
    result = run(job)
    assert sizes(job) == [3, 2, 1]
    assert_undisturbed(job, result)


@pytest.mark.parametrize(
    ("task", "kind", "target"), [("classification", "bert", "value"), ("completion", "gpt2", "c_fc")]
)
def test_lora_changes_its_targets_by_a_low_rank_and_leaves_a_plain_model(project, task, kind, target):
    job = project.job(task, (48, 9), lora={"rank": 2, "targets": target}, train__lr=3e-2, train__steps=24)
    result = run(job)
    before, after = load_file(project.models[kind] / "model.safetensors"), load(weights(job))
    moved = {name: after[name] - before[name] for name in before if name in after}
    ((name, change),) = ((name, change) for name, change in moved.items() if change.any())
    assert name.endswith(f"{target}.weight") and torch.linalg.matrix_rank(change, atol=1e-5) == 2
    assert not any("lora" in name for name in after) and sum(losses(job)[-6:]) < sum(losses(job)[:6])
    evaluated = raytrain.load(result.model).evaluate(project.folder / "dev.jsonl").metrics
    assert evaluated == pytest.approx(result.metrics["dev"], abs=1e-4)
    moments = max(folder_of(job).glob("checkpoints/*/exp_avg.safetensors"))
    assert moments.stat().st_size < len(weights(job)) / 5
    with pytest.raises(InputError, match=f"no linear layer is called nothing. Choose from .*{target}"):
        raytrain.check(changed(job, lora__targets="nothing"))


def test_a_newcomer_passes_an_audit_while_layers_are_frozen(project):
    train = {"steps": 5, "batch_size": 4, "micro_batch": 2, "unfreeze": 4, "exact": True}
    job = project.job(rows=[24], train=train, cluster={"workers": [1, 2], "audit": 1})
    result = run(job, launcher=ThreadCluster(1, until_someone_joins(1)))
    assert sizes(job) == [1, 2] and not events(job, "diverged")
    assert_undisturbed(job, result)
