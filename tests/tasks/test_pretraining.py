"""Each objective's corruption, and its loss against that of plain transformers."""

import itertools
import re

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import raytrain
from raytrain import InputError
from raytrain.data.records import Record
from raytrain.inference.saved_model import SavedModel
from raytrain.pipeline.plan import make_plan
from raytrain.tasks.core.loading import load_model
from tests.rigs import corpora
from tests.rigs.project import changed, run

DOCUMENTS = st.lists(
    st.lists(st.sampled_from([*corpora.FILLERS, "xyz", "qq", "."]), max_size=25), min_size=1, max_size=4
)
SEEDS = st.integers(0, 2**32)
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)


@pytest.fixture
def make_task(make_task):
    made = {}
    return lambda *names, **keys: (
        made.get(key := repr((names, keys))) or made.setdefault(key, make_task(*names, **keys))
    )


def block(task, documents):
    """As training sees it: documents with the end token between them."""
    rows = task.tokenizer.encode([" ".join(words) for words in documents])
    return np.concatenate([np.append(row, np.int32(task.tokenizer.end_id)) for row in rows])[:-1]


def long_block(task):
    return block(task, [["the", "xyz", "old", "case", "qq"] * 9] * 2)


def draws(count=300):
    return [np.random.default_rng(seed) for seed in range(count)]


def runs_of(flags):
    return [len(list(run)) for flag, run in itertools.groupby(flags) if flag]


def model_for(task, folder):
    return load_model(task, folder, transformers.AutoConfig.from_pretrained(folder))[0].eval()


@pytest.mark.parametrize(
    ("masking", "model"), [("token", "bert"), ("word", "bert"), ("word", "roberta"), ("span", "albert")]
)
@with_fixtures
@given(DOCUMENTS, SEEDS)
def test_masks_spare_special_tokens_and_the_text_can_be_put_back(make_task, masking, model, documents, seed):
    task = make_task("mlm", model, masking=masking, mask_rate=0.3)
    bare = block(task, documents)
    ids, batch = (
        task.tokenizer.add_special_tokens(bare)["input_ids"],
        task.collate([{"input_ids": bare}], np.random.default_rng(seed)),
    )
    read, chosen = batch.inputs["input_ids"][0], batch.answers["positions"]
    assert read.index_put((chosen,), batch.answers["labels"]).tolist() == ids.tolist()
    specials = set(task.tokenizer.pretrained.all_special_ids)
    assert not specials & set(ids[chosen.numpy()]) and specials & set(read[chosen].tolist()) <= {task.tokenizer.mask_id}
    assert len(chosen) <= 0.3 * len(bare) + 1


@pytest.mark.parametrize("masking", ["token", "word", "span"])
def test_masking_rates(make_task, masking):
    task = make_task("mlm", masking=masking)
    ids = long_block(task)
    found = [task.masker.corrupt(ids, rng) for rng in draws()]
    now, before = np.concatenate([read[at] for read, at in found]), np.concatenate([ids[at] for _, at in found])
    assert len(now) / 300 / (len(ids) - 1) == pytest.approx(0.15, abs=0.01)
    assert [(now == task.tokenizer.mask_id).mean(), (now == before).mean()] == pytest.approx([0.8, 0.1], abs=0.04)
    run_length = np.mean([length for _, at in found for length in runs_of(np.isin(np.arange(len(ids)), at))])
    assert run_length == pytest.approx({"token": 1.2, "word": 1.8, "span": 5}[masking], rel=0.2)


@pytest.mark.parametrize("model", ["bert", "roberta", "albert"])
@pytest.mark.parametrize("masking", ["word", "span"])
def test_a_word_is_hidden_whole(make_task, model, masking):
    task, text = make_task("mlm", model, masking=masking, mask_rate=0.4), "the xyz old qq case zzzz of"
    (ids,), words = (
        task.tokenizer.encode([text]),
        np.array(task.tokenizer.pretrained(text, add_special_tokens=False).word_ids()),
    )
    seen = set()
    for rng in draws(60):
        _, chosen = task.masker.corrupt(ids, rng)
        assert np.isin(words, words[chosen]).sum() == len(chosen)
        seen |= set(words[chosen])
    assert len(seen) > 4


def test_terms_are_hidden_whole_and_first(project, make_task):
    task = make_task("mlm", "roberta", term_share=1).with_terms(["Old Case", "old case report", "xy"])
    (ids,) = task.tokenizer.encode([" the" * 9 + " old case report old xyz" + " the" * 5 + " old case"])
    hidden = [task.tokenizer.text(ids[task.masker.corrupt(ids, rng)[1]].tolist()) for rng in draws(40)]
    assert all("old case" in text for text in hidden) and any("old case report" in text for text in hidden)
    assert all("old case report" in text for text in hidden if "report" in text)

    plain, listed = (
        project.job("mlm", name="plain"),
        project.job("mlm", data__terms=project.write("terms.txt", "Loan bank\r\n\r\n")),
    )
    assert run(plain).metrics != run(listed).metrics
    project.write("terms.txt", "court lease")
    with pytest.raises(InputError, match=r"data\.terms has changed"):
        run(listed)


@with_fixtures
@given(DOCUMENTS, SEEDS)
def test_t5s_sentinels_lead_back_to_the_text(make_task, documents, seed):
    task = make_task("span_corruption", "t5", mask_rate=0.4, span_length=1.5)
    ids, sentinels = block(task, documents), task.tokenizer.sentinels.tolist()
    source, (*target, end) = task.corrupt({"input_ids": ids}, np.random.default_rng(seed))
    spans = {}
    for token in target:
        if token in sentinels:
            spans[token] = span = []
        else:
            span.append(token)
    assert [token for each in source for token in spans.get(each, [each])] == ids.tolist()
    assert list(spans) == sentinels[: len(spans)] and all(spans.values()) and end == task.tokenizer.end_id not in target


def test_t5s_rates(make_task):
    task = make_task("span_corruption", "t5")
    ids = long_block(task)
    targets = np.concatenate([task.corrupt({"input_ids": ids}, rng)[1][:-1] for rng in draws()])
    spans = np.isin(targets, task.tokenizer.sentinels).sum()
    assert [(len(targets) - spans) / 300 / len(ids), len(targets) / spans - 1] == pytest.approx([0.15, 3], rel=0.05)


@with_fixtures
@given(DOCUMENTS, SEEDS)
def test_barts_input_is_its_target_with_gaps(make_task, documents, seed):
    task = make_task("infilling", "bart")
    ids = block(task, documents)
    source, target = task.corrupt({"input_ids": ids}, np.random.default_rng(seed))
    assert target[1:-1].tolist() == ids.tolist() and len(source) <= len(ids)
    gap, rest = f"[^{chr(256 + task.tokenizer.end_id)}]*", "".join(chr(256 + token) for token in ids)
    assert re.fullmatch("".join(gap if each == task.tokenizer.mask_id else chr(256 + each) for each in source), rest)


def test_barts_rates(make_task):
    task = make_task("infilling", "bart")
    ids = long_block(task)
    sources = np.concatenate([task.corrupt({"input_ids": ids}, rng)[0] for rng in draws()])
    masks = (sources == task.tokenizer.mask_id).sum()
    hidden = 300 * len(ids) - len(sources) + masks
    assert [hidden / 300 / len(ids), hidden / masks] == pytest.approx([0.3, 3], rel=0.07)


@with_fixtures
@given(DOCUMENTS, SEEDS)
def test_mass_hides_half_in_place(make_task, documents, seed):
    task = make_task("mass")
    ids, end = block(task, documents), task.tokenizer.end_id
    source, target = task.corrupt({"input_ids": ids}, np.random.default_rng(seed))
    spans = [(len(ids) - len(target) + 1, target[:-1]), *((start, target) for start in range(len(ids)))]
    assert any([*source[:start], *span, *source[start + len(span) :]] == ids.tolist() for start, span in spans)
    assert abs(len(target) - len(ids) / 2) < 2 and np.array_equal(source == end, ids == end)


def test_where_masss_span_starts_and_what_its_decoder_sees(make_task):
    task = make_task("mass", languages=["en", "de"], max_length=50)
    (item,) = task.encode([Record(" ".join(corpora.WORDS[:40]), extra="de")])
    batch = task.batch(item.examples * 600, draws(600))
    assert task.tokenizer.text(batch.inputs["input_ids"][0, :4].tolist()) == "de :"
    first = batch.answers["labels"].split(batch.answers["counts"].tolist())
    starts = np.array([item.examples[0]["input_ids"].tolist().index(row[0]) for row in first])
    assert [(starts == 0).mean(), (starts == 20).mean()] == pytest.approx([0.23, 0.23], abs=0.05)
    assert batch.inputs["decoder_input_ids"][0, 1:20].tolist() == first[0][:19].tolist()
    assert (batch.inputs["input_ids"] == task.tokenizer.mask_id).sum() / 600 == pytest.approx(16, abs=0.3)


@pytest.mark.parametrize(("name", "kind"), [("span_corruption", "t5"), ("infilling", "bart"), ("mass", "bart")])
def test_a_denoising_loss_is_that_of_transformers(make_task, models, name, kind):
    task = make_task(name, kind)
    examples = [item.examples[0] for item in task.encode([Record(row["text"]) for row in corpora.language(5)])]
    batch, model = task.batch(examples, draws(5)), model_for(task, models[kind])
    model.config.decoder_start_token_id = task.tokenizer.pad_id
    rows = batch.answers["labels"].split(batch.answers["counts"].tolist())
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    expected = model(batch.inputs["input_ids"], batch.inputs["attention_mask"], labels=labels).loss
    assert task.loss(model, batch).item() / batch.targets == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(("name", "kind"), [("mlm_nsp", "bert"), ("mlm_sop", "albert")])
def test_pairs_are_whole_sentences_and_their_loss_is_that_of_transformers(make_task, models, name, kind):
    task = make_task(name, kind, max_length=24, mask_rate=0.25)
    texts = [f"the {a} . {a} {b} {a} . {b} {a} {b} . {b} of" for a, b in itertools.pairwise(corpora.WORDS[20:31])]
    texts = [text.replace(" .", ".") for text in texts]
    batch = task.collate([{"input_ids": ids} for ids in task.tokenizer.encode(texts)], np.random.default_rng(1))
    positions, pairs = batch.answers["positions"], batch.answers["pairs"]
    whole = batch.inputs["input_ids"].flatten().index_put((positions,), batch.answers["labels"]).view(10, -1)
    for row, spoiled, text in zip(whole, pairs, texts, strict=True):
        segments = (row == task.tokenizer.end_id).cumsum(dim=0)
        first, second = (task.tokenizer.text(row[segments == side].tolist()).replace(" .", ".") for side in (0, 1))
        assert first.endswith(".") and second.endswith(".") and (f". {first} {second}" in text) != spoiled
        assert (f"{second} {first}" in text) == (spoiled and name == "mlm_sop")
    assert 2 < pairs.sum() < 8 and set(batch.answers["counts"].tolist()) == {2}

    model, labels = model_for(task, models[kind]), torch.full_like(whole, -100)
    labels.view(-1)[positions] = batch.answers["labels"]
    expected = model(
        **batch.inputs, labels=labels, **{"next_sentence_label" if kind == "bert" else "sentence_order_label": pairs}
    )
    assert task.loss(model, batch).item() / batch.targets == pytest.approx(expected.loss.item(), rel=1e-5)


@pytest.mark.parametrize("name", ["mlm_nsp", "mlm_sop"])
@with_fixtures
@given(DOCUMENTS, DOCUMENTS, SEEDS)
def test_a_pair_fits_whatever_its_blocks_hold(make_task, name, one, other, seed):
    task = make_task(name)
    examples = [{"input_ids": block(task, documents)[: task.block_length]} for documents in (one, other)]
    batch = task.collate(examples, np.random.default_rng(seed))
    assert (
        batch.inputs["input_ids"].shape[1] <= 32 and task.tokenizer.is_ordinary[batch.answers["labels"].numpy()].all()
    )


def test_the_shape_of_a_row_does_not_tell_a_wrong_next_segment(make_task):
    task, rng = make_task("mlm_nsp", max_length=130), np.random.default_rng(0)
    text = block(task, [rng.choice([*corpora.FILLERS[:14], "."], 200 * task.block_length)])
    batch = task.collate([{"input_ids": ids} for ids in text.reshape(200, -1)], rng)
    lengths, wrong = batch.inputs["attention_mask"].sum(dim=1).numpy(), batch.answers["pairs"].numpy() == 1
    assert scipy.stats.ks_2samp(lengths[wrong], lengths[~wrong]).statistic < 0.2


def test_text_with_no_spaces_still_gets_its_masks(make_task):
    task = make_task("mlm", "roberta", masking="word")
    assert len(task.masker.corrupt(task.tokenizer.encode(["合同条款" * 10])[0], np.random.default_rng(0))[1]) == 16


def test_electra_samples_from_its_generator_and_a_right_sample_is_original(make_task, models):
    task = make_task("electra", "electra", max_length=130)
    batch = task.collate([{"input_ids": block(task, [["loan"] * 100])}] * 100, np.random.default_rng(0))
    logits, (loan, bank) = torch.full((int(batch.targets), task.tokenizer.size), -99.0), block(task, [["loan", "bank"]])
    logits[:, [loan, bank, task.tokenizer.mask_id]] = torch.tensor([0.7, 0.3, 9]).log()
    filled, replaced = task.filled(logits, batch)
    assert torch.equal(replaced, filled == bank) and set(filled[:, 1:-1].unique().tolist()) == {loan, bank}
    assert replaced.sum() / batch.targets == pytest.approx(0.3, abs=0.04)

    model = model_for(task, models["electra"])
    generated = task.logits(model, batch)
    filled, replaced = task.filled(generated, batch)
    expected = (
        torch.nn.functional.cross_entropy(generated, batch.answers["labels"]) + 50 * model(filled, labels=replaced).loss
    )
    assert task.loss(model, batch).item() / batch.targets == pytest.approx(expected.item(), rel=1e-4)


def test_a_permutations_target_sees_the_targets_before_it_and_no_others(make_task, models):
    task = make_task("permutation", "xlnet", mask_rate=0.25)
    ids, model = block(task, [corpora.WORDS[:16]]), model_for(task, models["xlnet"])
    batch = task.collate([{"input_ids": ids}], np.random.default_rng(0))
    order, before = batch.answers["wanted"][0, :-1], task.logits(model, batch)
    assert len(order) == 4 and batch.answers["labels"].tolist() == ids[order].tolist()
    for turn, position in enumerate(order):
        other = batch.inputs["input_ids"].clone()
        other[0, position] += 20
        after = task.logits(model, type(batch)({"input_ids": other}, batch.answers))
        assert ((after - before).abs().amax(dim=1) > 1e-5).tolist() == [each > turn for each in range(4)]


def test_back_translation_trains_on_its_own_translation(trained):
    ours = raytrain.load(folder := trained("back_translation"))
    task, text = SavedModel.find(folder).task, "loan bank profit bond"
    model, tokenizer = model_for(task, folder), transformers.AutoTokenizer.from_pretrained(folder)
    there = ours.predict([{"text": text, "language": "de"}])[0]["output"]
    labels = torch.tensor([tokenizer(f" {text}").input_ids[1:]])
    expected = model(torch.tensor([tokenizer(f"de: {there}").input_ids]), labels=labels).loss
    batch = task.collate(task.encode([Record(text, None, [], "de")])[0].examples, np.random.default_rng(0))
    assert task.loss(model, batch).item() / batch.targets == pytest.approx(expected.item(), rel=1e-4)


def test_a_files_name_tells_its_language(project):
    for side, text in (("en", "loan\nbank\n"), ("DE", "fever\ncough\n")):
        project.write(f"mono.{side}", text), project.write(f"val.{side}", text)
    job = project.job("back_translation", (), data__train=["mono.en", "mono.DE"], data__dev="val.{DE,en}")
    records = list(make_plan(job).data.open()["dev"].records())
    assert [(each.text, each.answer, each.extra) for each in records] == [
        ("fever", ["loan"], "de"),
        ("cough", ["bank"], "de"),
    ]
    with pytest.raises(InputError, match="says en or de"):
        raytrain.check(changed(job, data__train=project.write("mono.txt", "loan")))


@pytest.mark.parametrize(
    ("objective", "task", "kept"),
    [
        ("mlm_nsp", "classification", "pooler.dense"),
        ("mlm_sop", "ner", "attention.query"),
        ("electra", "question_answering", "self.query"),
        ("permutation", "classification", "layer.0.ff.layer_1"),
        ("span_corruption", "summarization", "EncDecAttention.q"),
        ("infilling", "translation", "encoder_attn.q_proj"),
        ("mass", "back_translation", "crossattention.self.query"),
    ],
)
def test_a_result_is_a_start_for_a_downstream_task(project, trained, objective, task, kept):
    job = changed(project.job(task, (8, 4), train={"steps": 1, "lr": 1e-30}), model=trained(objective))
    folders = trained(objective), run(job).model
    before, after = (
        next(each for name, each in load_file(f"{folder}/model.safetensors").items() if name.endswith(f"{kept}.weight"))
        for folder in folders
    )
    torch.testing.assert_close(before, after)
    if task == "classification":
        model, texts = raytrain.load(folders[1]), ["loan", "the old case of the new report"]
        assert model.predict(texts)[0]["score"] == pytest.approx(model.predict(texts[:1])[0]["score"], abs=1e-5)


@pytest.mark.parametrize(
    ("task", "model", "keys", "said"),
    [
        ("mlm_nsp", "roberta", {}, "no head for pairs"),
        ("mlm_nsp", "bert", {"train__micro_batch": 1}, "at least 2"),
        ("electra", "bert", {}, "needs an ELECTRA"),
        ("permutation", "gpt2", {}, "needs an XLNet"),
        ("span_corruption", "bart", {}, "needs T5's tokenizer"),
        ("infilling", "t5", {}, "mask token"),
        ("clm", "gpt2", {"data__terms": "train.jsonl"}, "for masked LM"),
        ("back_translation", "bart", {"train__zero": 3}, "Use 2"),
        ("mlm", "distilbert", {"weights": "random", "init": "t-fixup"}, "architecture of BERT and RoBERTa"),
        ("classification", "bert", {"train__phases": [{"share": 1}]}, "Use `stages`"),
        ("mlm", "bert", {"train__phases": [{"share": 1, "max_length": 64}]}, "is only 32"),
    ],
)
def test_what_does_not_suit_an_objective(project, task, model, keys, said):
    with pytest.raises(InputError, match=said):
        raytrain.check(project.job(task, [8], model, **keys))


def test_what_cannot_teach_an_objective(project, trained):
    with pytest.raises(InputError, match="has the heads of electra"):
        raytrain.check(project.job("mlm", [8], distill={"teacher": trained("electra")}))
    with pytest.raises(InputError, match=r"distill\.hidden cannot"):
        raytrain.check(project.job("infilling", [8], distill={"teacher": trained("infilling"), "hidden": 1}))
