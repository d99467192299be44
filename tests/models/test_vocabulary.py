import shutil

import pytest
import torch
import transformers

import raytrain
from raytrain import InputError
from raytrain.config.loading import job_from
from raytrain.config.stages import jobs_from
from raytrain.models.hf import save_model
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.pipeline.plan import materialize, plan_for
from raytrain.pipeline.runner import execute_run
from raytrain.pipeline.signals import StopSignal
from raytrain.runs.callbacks import Callback
from tests.rigs import corpora
from tests.rigs.project import changed, run

ROWS = [
    {"text": f"{row['text']} ease tor {'lien ' * (n % 2)}{'ease ' * (n % 3)}"}
    for n, row in enumerate(corpora.language(60))
]
ROWS.append(
    {"text": "eased easel easeful loans loaned loanable"}
)  # unigram pieces come from what different words share
OTHERS = " please distorted eases, torn (bank) lien2 uneasé"


def made(project, family, kind, size, **keys):
    job = project.job("mlm", [ROWS], family, vocabulary={"kind": kind, "size": size}, data__split={"dev": 0.2})
    return run(changed(job, **keys))


def tokenizers_of(*folders):
    return [transformers.AutoTokenizer.from_pretrained(folder) for folder in folders]


@pytest.mark.parametrize("model", ["bert", "roberta"])
def test_the_commonest_missing_words_are_added_and_others_keep_their_pieces(project, model):
    result = made(project, model, "extend", 2)
    general, new = tokenizers_of(project.models[model], result.model)
    added = new.convert_ids_to_tokens(range(len(general), len(new)))
    assert [token.lstrip("Ġ") for token in added] == ["ease", "tor"] and new.tokenize(" ease tor") == added
    assert new(OTHERS, "the").data == general(OTHERS, "the").data
    assert new.decode(new(" the ease of").input_ids) == general.decode(general(" the ease of").input_ids)
    report = result.vocabulary
    assert report["overlap"] == len(general) / len(new) and report["held_out"]
    assert report["new"]["pieces_per_word"] < report["general"]["pieces_per_word"]


@pytest.mark.parametrize("tied", [True, False])
def test_old_rows_stay_and_a_new_one_is_the_mean_of_its_pieces(project, tied):
    (general,), start = tokenizers_of(project.models["bert"]), project.folder / "start"
    config = transformers.AutoConfig.from_pretrained(project.models["bert"], tie_word_embeddings=tied)
    before = transformers.AutoModelForMaskedLM.from_config(config)
    torch.nn.init.normal_(before.get_output_embeddings().bias)
    save_model(before, start), general.save_pretrained(start)
    after = transformers.AutoModelForMaskedLM.from_pretrained(
        made(project, "bert", "extend", 1, **{"model": start}).model
    )
    assert (after.get_output_embeddings().weight is after.get_input_embeddings().weight) == tied
    pieces = general.encode("ease", add_special_tokens=False)
    for name in (
        "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.weight",
        "cls.predictions.decoder.bias",
    ):
        old, new = before.get_parameter(name), after.get_parameter(name)
        assert torch.equal(new[:-1], old)
        torch.testing.assert_close(new[-1], old[pieces].mean(dim=0))


@pytest.mark.parametrize(
    ("model", "kind", "size"),
    [
        ("bert", "wordpiece", 220),
        ("bert", "bpe", 450),
        ("bert", "unigram", 90),
        ("roberta", "bpe", 450),
        ("t5", "unigram", 100),
    ],
)
def test_a_trained_vocabulary_takes_embeddings_over_by_what_its_tokens_spell(project, model, kind, size):
    folders = project.models[model], made(project, model, kind, size).model
    general, new = tokenizers_of(*folders)
    before, after = (transformers.AutoModel.from_pretrained(folder) for folder in folders)
    assert type(new.backend_tokenizer.model).__name__.lower() == kind and len(new) == after.config.vocab_size <= size
    assert after.config.pad_token_id == new.pad_token_id and len(new.tokenize(" ease")) == 1
    old_rows, new_rows = (
        [each.get_input_embeddings().weight[tokenizer(text).input_ids] for text in (" loan", " ease")]
        for each, tokenizer in ((before, general), (after, new))
    )
    assert torch.equal(old_rows[0], new_rows[0])
    torch.testing.assert_close(new_rows[1][-2], old_rows[1][model != "t5" : -1].mean(dim=0))


def test_later_stages_train_on_the_one_stored_vocabulary(project):
    stages = {"words": {"vocabulary": {"kind": "wordpiece", "size": 150}}, "adapt": {"model": "@words"}}
    stages["scratch"] = {"model": "@words", "weights": "random"}
    keys = project.staged(project.job("mlm", [ROWS, 5], train__steps=2), **stages)
    assert [each.kind for each in raytrain.check(keys).stages.values()] == ["vocabulary", "training", "training"]
    first, again = (run_jobs(jobs_from(keys), Callback(), in_this_process) for _ in range(2))
    vocabularies = [each.get_vocab() for each in tokenizers_of(*(stage.model for stage in again.stages.values()))]
    assert first == again and vocabularies == vocabularies[:1] * 3 and len(vocabularies[0]) == 150
    project.write("train.jsonl", ROWS[1:])
    with pytest.raises(InputError, match="its texts or its model have changed"):
        run_jobs(jobs_from(keys), Callback(), in_this_process)


def test_only_the_driver_needs_to_see_the_model(project, tmp_path):
    folder = shutil.copytree(project.models["bert"], tmp_path / "general")
    job = changed(project.job("mlm", [ROWS], vocabulary={"kind": "extend", "size": 2}), model=str(folder))
    run_spec, inputs = materialize(plan_for(job_from(job)))
    shutil.rmtree(folder)
    result = execute_run(run_spec, inputs, Callback(), in_this_process, StopSignal())
    assert tokenizers_of(result.model)[0].tokenize("ease") == ["ease"]


def test_what_cannot_be_made(project):
    with pytest.raises(InputError, match="Only a WordPiece or a byte-level BPE"):
        made(project, "albert", "extend", 5)
    with pytest.raises(InputError, match=r"Raise vocabulary\.size"):
        made(project, "bert", "unigram", 5)


def test_the_sample_comes_from_every_file(project, monkeypatch):
    monkeypatch.setattr("raytrain.data.corpus.partitions.PARTITION_BYTES", 100)
    files = [project.write(f"{word}.csv", "text\n" + f"{word}\n" * 999).name for word in ("ease", "lien")]
    result = made(project, "bert", "extend", 2, data__train=files, vocabulary__megabytes=0.001)
    assert tokenizers_of(result.model)[0].tokenize("ease lien") == ["ease", "lien"]


def test_the_report_measures_texts_from_all_over_the_corpus(project, monkeypatch):
    keys = {"data__train": [project.write("two.csv", "text\n" + "bank\n" * 500 + "uneased\n" * 500).name]}
    keys |= {"data__split": {}}
    whole = made(project, "bert", "extend", 1, **keys).vocabulary["general"]["pieces_per_word"]
    monkeypatch.setattr("raytrain.pipeline.stages.vocabulary._CHARACTERS_MEASURED", 400)
    part = made(project, "bert", "extend", 1, name="part", **keys).vocabulary["general"]["pieces_per_word"]
    assert whole > 1.5 and part == pytest.approx(whole, rel=0.05)


def test_a_stage_that_starts_from_a_vocabulary_is_the_model_that_was_asked_for(project):
    size = {"num_hidden_layers": 3, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    job = changed(
        project.job("mlm", [ROWS], train__steps=1),
        model="bert",
        weights="random",
        config=size,
        tokenizer=project.models["bert"],
    )
    keys = project.staged(job, words={"vocabulary": {"kind": "bpe", "size": 300}}, learn={"model": "@words"})
    config = transformers.AutoConfig.from_pretrained(run_jobs(jobs_from(keys), Callback(), in_this_process).model)
    assert (config.num_hidden_layers, config.vocab_size) == (3, 300)
