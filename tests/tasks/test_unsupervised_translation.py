"""Translation with no parallel text: a word list that is found, a start from it, and a vector for each language."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import raytrain
from raytrain import InputError
from raytrain.config.data import Data
from raytrain.config.stages import jobs_from
from raytrain.data.knowledge.lexicon import Lexicon
from raytrain.data.records import Record
from raytrain.inference.saved_model import SavedModel
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from tests.rigs import corpora
from tests.rigs.project import Recorder, changed, run

CIPHER = dict(zip(corpora.WORDS[:16], corpora.WORDS[20:36], strict=True)) | {digit: digit for digit in "123456"}


def texts(count, seed):
    """Each word has followers of its own. The languages share only their digits."""
    rng, words = random.Random(0), list(CIPHER)
    followers = {word: [words[(number + 1) % len(words)], *rng.sample(words, 2)] for number, word in enumerate(words)}
    rng = random.Random(seed)
    rows = [[rng.choice(words)] for _ in range(count)]
    for row in rows:
        for _ in range(rng.randint(2, 4)):
            row.append(rng.choice(followers[row[-1]]))
    return [" ".join(row) for row in rows]


def in_cipher(text):
    return " ".join(CIPHER[word] for word in text.split())


def test_a_cipher_is_broken_with_no_parallel_text(project):
    project.write("mono.en", "\n".join(texts(1500, 1)))
    project.write("mono.de", "\n".join(map(in_cipher, texts(1500, 2))))
    held_out = [{"text": text, "target": in_cipher(text), "language": "en"} for text in texts(20, 3)]
    job = project.job("back_translation", (0, 0, held_out), data__train=["mono.en", "mono.de"])
    start = {"task": "word_by_word", "data": {"dictionary": "@pairs"}}
    start["options"] = job.options | {"language_embeddings": True}
    start["train"] = {"steps": 250, "batch_size": 32, "micro_batch": 32, "lr": 1e-2}
    back = {"model": "@start", "train": {"steps": 3, "lr": 1e-4}}
    keys = project.staged(job, pairs={"lexicon": None}, start=start, back=back)
    results = run_jobs(jobs_from(keys), Recorder(), in_this_process).stages
    (file,) = Path(results["pairs"].output).iterdir()
    assert {row["en"]: row["de"] for row in map(json.loads, file.read_text().splitlines())} == CIPHER
    assert min(results[stage].metrics["test"]["bleu"] for stage in ("start", "back")) > 50
    assert SavedModel.find(results["back"].model).task.options.language_embeddings


def test_a_word_list_as_users_save_it(project):
    project.write("words.csv", "My words\n\n;DE;en\n0;Hund;dog\n1;Köter;dog\n\n2;Hund;hound\n")
    lexicon = Lexicon.read(Data(root=str(project.folder), dictionary="words.csv"), ["en", "de"])
    assert lexicon.translate("A DOG, a hound.", "en") == "A Hund, a Hund."
    assert lexicon.translate("köter hund", "de") == "dog dog"


def test_the_noise_drops_and_moves_whole_words(trained):
    task = SavedModel.find(trained("word_by_word")).task
    words = [*corpora.WORDS[:9], "zebra"]
    (item,) = task.encode([Record(" ".join(words), None, [], "de")])
    rows = [task.collate(item.examples, np.random.default_rng(seed)).inputs for seed in range(200)]
    read = [task.tokenizer.text(row["input_ids"][0].tolist()).split()[1:] for row in rows]
    assert np.mean([*map(len, read)]) == pytest.approx(9, abs=0.25)
    whole = [row for row in read if len(row) == len(words)]
    assert max(abs(words.index(word) - place) for row in whole for place, word in enumerate(row)) in (2, 3)
    assert rows[0]["languages"].tolist() == [[1, 0]]  # it reads en and writes de


@pytest.mark.parametrize("kind", ["bart", "t5", "bert"])
def test_each_stack_gets_the_vector_of_its_own_language(project, kind):
    options = {"max_new_tokens": 8, "num_beams": 2, "language_embeddings": True}
    saved = SavedModel.find(run(project.job("back_translation", (12, 3), kind, options=options, train__steps=1)).model)
    task, model = saved.task, saved.torch_module("cpu")
    examples = task.encode([Record("loan bank", None, ["fever"], "en")])[0].examples
    batch = task.collate(examples, np.random.default_rng(0))
    german, english = model.own_head.weight
    assert german.ne(english).all()
    read = torch.cat([torch.tensor([[model.config.decoder_start_token_id]]), batch.answers["labels"][None, :-1]], dim=1)
    expected = model(
        inputs_embeds=model.get_encoder().get_input_embeddings()(batch.inputs["input_ids"]) + english,
        decoder_inputs_embeds=model.get_decoder().get_input_embeddings()(read) + german,
    ).logits[0]
    torch.testing.assert_close(task.logits(model, batch), expected)


def test_mass_hands_its_languages_on(project):
    options = {"languages": ["en", "de"], "language_embeddings": True}
    model = run(project.job("mass", [corpora.two_languages(12)], "bart", options=options, train__steps=2)).model
    job = changed(project.job("back_translation", [12], name="back", train={"steps": 1, "lr": 1e-30}), model=model)
    after = run(changed(job, options__languages=["de", "en"])).model
    torch.testing.assert_close(*(SavedModel.find(each).torch_module("cpu").own_head.weight for each in (model, after)))
    with pytest.raises(InputError, match="has embeddings for the languages de and en"):
        raytrain.check(changed(job, options__languages=["en", "de"], options__language_embeddings=False))


@pytest.mark.parametrize(
    ("english", "german", "said"),
    [("a b c", "", "too little text in en"), (" ".join("abcdefghijk"), " ".join("lmnopqrstuv"), "share no common")],
)
def test_texts_in_which_no_word_list_can_be_found(project, english, german, said):
    rows = [{"text": english, "language": "en"}, {"text": german or "x", "language": "de"}] * 5
    with pytest.raises(InputError, match=said):
        run(project.job("back_translation", [rows], lexicon={}))
