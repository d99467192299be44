"""Tasks that write, against plain transformers, sacreBLEU and rouge-score."""

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from safetensors.torch import load

import raytrain
from raytrain import InputError
from raytrain.data.records import Record
from raytrain.inference.saved_model import SavedModel
from raytrain.tasks.core.generation import Generated
from tests.rigs import corpora
from tests.rigs.project import run, weights

ROWS = corpora.rewriting(7, seed=8)


def test_scores_with_several_references(make_task):
    rng = np.random.default_rng(0)

    def text():
        return " ".join(rng.choice(["the", "Cats", "cat", "ran,", "running"], rng.integers(3, 14)))

    given, references = [text() for _ in range(30)], [[text() for _ in range(1 + n % 3)] for n in range(30)]
    task = make_task("seq2seq", "t5")
    items = task.encode([Record("a", answer=own) for own in references])
    outcomes = [task.judge(item, [Generated(own, 1, True, (1.0, 1))]) for item, own in zip(items, given, strict=True)]
    found, streams = task.score(outcomes).metrics, [[[*own, None, None][n] for own in references] for n in range(3)]
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(given, streams).score) and found["bleu"] > 1
    for name in ("rouge1", "rouge2", "rougeL", "rougeLsum"):
        scorer = RougeScorer([name], use_stemmer=True)
        each = [scorer.score_multi(*pair)[name].fmeasure for pair in zip(references, given, strict=True)]
        assert found[name] == pytest.approx(np.mean(each))


@pytest.mark.parametrize("task", ["translation", "summarization", "seq2seq"], ids=["t5", "bart", "fresh decoder"])
def test_the_loss_and_the_beam_search_of_transformers(project, task):
    search = {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2, "min_new_tokens": 3}
    folder = run(project.job(task, [48], options=search | {"max_new_tokens": 16}, train__steps=6)).model
    ours, theirs = raytrain.load(folder), transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer, sums, written = transformers.AutoTokenizer.from_pretrained(folder), np.zeros(2), []
    for row in ROWS:
        ids, labels = (tokenizer(row[key], return_tensors="pt").input_ids for key in ("text", "target"))
        logits = theirs(input_ids=ids, decoder_input_ids=theirs.prepare_decoder_input_ids_from_labels(labels)).logits
        sums += [torch.nn.functional.cross_entropy(logits[0], labels[0], reduction="sum").item(), labels.numel()]
        written.append(tokenizer.decode(theirs.generate(ids, max_new_tokens=16)[0], skip_special_tokens=True).strip())
    assert ours.evaluate(project.write("rows.jsonl", ROWS)).metrics["loss"] == pytest.approx(sums[0] / sums[1], 1e-4)
    assert [each["output"] for each in ours.predict([row["text"] for row in ROWS])] == written


def test_a_fresh_decoder_gets_the_pretrained_encoder_and_a_rate_of_its_own(project):
    still, moving = (
        project.job("seq2seq", [16], name=name, train={"steps": 2, "lr": 1e-30, "parts": parts})
        for name, parts in {"still": {}, "moving": {"decoder": {"lr": 1e-2, "warmup": 0}}}.items()
    )
    run(still), run(moving)
    before, after = load(weights(still)), load(weights(moving))
    assert {name.split(".")[0] for name in before if not torch.allclose(before[name], after[name])} == {"decoder"}
    published, name = (
        load((project.models["bert"] / "model.safetensors").read_bytes()),
        "encoder.layer.0.output.dense.weight",
    )
    torch.testing.assert_close(after[f"encoder.{name}"], published[f"bert.{name}"])
    with pytest.raises(InputError, match="has no decodr"):
        raytrain.check(project.job("seq2seq", train__parts={"decodr": {"lr": 1}}))


def test_only_the_completion_counts_and_a_batch_writes_what_each_would_alone(project):
    folder = run(project.job("completion", [48], options={"max_new_tokens": 12}, train__steps=6)).model
    ours, theirs = raytrain.load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, sums, written = transformers.AutoTokenizer.from_pretrained(folder), np.zeros(2), []
    rows = [row | {"text": " ".join(row["text"].split()[:9])} for row in ROWS]
    for row in rows:
        prompt, answer = tokenizer(row["text"]).input_ids, tokenizer(f" {row['target']}<|endoftext|>").input_ids
        loss = theirs(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        sums += [loss.item() * len(answer), len(answer)]
        more = theirs.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :]
        written.append(tokenizer.decode(more, skip_special_tokens=True).strip())
    assert ours.evaluate(project.write("rows.jsonl", rows)).metrics["loss"] == pytest.approx(sums[0] / sums[1], 1e-4)
    assert [each["output"] for each in ours.predict([row["text"] for row in rows])] == written


def test_a_cut_spares_the_template_and_the_shorter_text(make_task):
    task = make_task("completion", "gpt2", template=" case {text} for {text_pair} judge", max_new_tokens=8)
    (item,) = task.encode([Record("loan" + " bank" * 99, "fever cough")])
    prompt = task.tokenizer.text(item.examples[0]["input_ids"].tolist())
    assert item.truncated and prompt == f" case loan{' bank' * 18} for fever cough judge"


def test_a_prompt_that_is_to_be_continued_keeps_its_end(make_task):
    task = make_task("completion", "gpt2", template=" case{text}", max_new_tokens=8)
    (item,) = task.encode([Record(" loan" + " bank" * 99 + " fever")])
    assert task.tokenizer.text(item.examples[0]["input_ids"].tolist()) == f" case{' bank' * 22} fever"


def test_padding_does_not_count_as_written(trained):
    model = raytrain.load(trained("completion"), overrides={"options.no_repeat_ngram_size": 1})
    texts = [row["text"] for row in ROWS]
    assert model.predict(texts) == [model.predict([text])[0] for text in texts]


@pytest.mark.parametrize("task", ["summarization", "completion"])
def test_targets_that_are_cut_are_counted(project, task):
    rows = [{"text": "loan", "target": "bank " * words} for words in (2, 20)]
    assert (
        "1 of the 2 training records have a target that is cut" in raytrain.check(project.job(task, [rows])).warnings[0]
    )


def test_an_end_that_bart_was_forced_to_write_is_not_its_choice(trained):
    model = SavedModel.find(trained("summarization"))
    module, (item,) = model.module("cpu"), model.task.encode([Record(ROWS[0]["text"])])
    tasks = [model.task.with_parameters(model.task.Parameters(max_new_tokens=most)) for most in (3, 30)]
    assert [task.infer(module, item.examples)[0].ended for task in tasks] == [False, True]


def test_labels_that_yaml_reads_as_booleans(make_task):
    options = make_task("prompted", "gpt2").Options(labels=[True, False]).labels
    assert options == {"true": "true", "false": "false"}


@pytest.mark.parametrize("shots", [0, 2])
def test_a_label_is_chosen_by_its_likelihood(project, shots):
    folder, rows = project.models["gpt2"], corpora.classification(6)
    words = {"finance": "bank", "health": "fever and cough", "law": "fever dose"}
    use = {"task": "prompted", "options.template": "{text}:", "options.labels": words}
    file = project.write("rows.jsonl", rows)
    found = raytrain.load(folder, overrides=use).evaluate(file, shots=shots, shots_from=(shots and file) or None)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(folder), []
    shown = "".join(f"{row['text']}: {words[row['label']]}\n\n" for row in rows[:shots])
    for row in rows:
        prompt, logs = tokenizer(f"{shown}{row['text']}:").input_ids, []
        for answer in tokenizer([f" {each}" for each in words.values()]).input_ids:
            loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
            logs.append(-loss.item() * len(answer))
        losses.append(-torch.tensor(logs).log_softmax(dim=0)[list(words).index(row["label"])].item())
    assert found.metrics["loss"] == pytest.approx(np.mean(losses), 1e-4)


@pytest.mark.parametrize(
    ("task", "model", "keys", "said"),
    [
        ("translation", "gpt2", {}, "has no encoder"),
        ("completion", "bert", {}, "bert"),
        ("completion", "gpt2", {"options": {"template": "no field"}}, "where the text goes"),
        ("completion", "gpt2", {"options": {"max_new_tokens": 30}}, "at most half"),
        ("translation", "t5", {"options": {"template": "the " * 40 + "{text}"}}, "leaves no room"),
        ("translation", "t5", {"data__text_pair": "target"}, "no {text_pair}"),
        ("translation", "t5", {"train__parts": {"lm_head": {"lr": 1}}}, "has no lm_head"),
        ("retrieval", "t5", {}, "t5"),
        ("extractive_summarization", "gpt2", {}, "needs an encoder"),
        ("sentscore", "bart", {}, "needs a T5"),
        ("multitask", "t5", {"options__template": "say: {text}"}, "options.template"),
        ("preference", "llama", {"options__label_smoothing": 0.1}, "options.label_smoothing"),
    ],
)
def test_a_model_or_an_option_that_does_not_suit_the_task(project, task, model, keys, said):
    with pytest.raises(InputError, match=said):
        raytrain.check(project.job(task, [8], model, **keys))


def test_a_model_that_needs_language_codes_is_refused(project):
    transformers.MBartTokenizer(
        vocab=[(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", "a", "b", "c")]
    ).save_pretrained(project.folder / "mbart")
    with pytest.raises(InputError, match="needs language codes"):
        raytrain.check(project.job("translation", [8], "bart", tokenizer=str(project.folder / "mbart")))
