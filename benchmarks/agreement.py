"""raytrain's scores for models that others trained, beside those of a scoring that uses none of raytrain."""

import gzip
import json
from pathlib import Path

import sacrebleu
import torch
import transformers
import typer
from torchmetrics.functional.text import squad

import raytrain

READER, TRANSLATOR = "distilbert/distilbert-base-cased-distilled-squad", "google-t5/t5-small"
PREFIX = "translate English to German: "

app = typer.Typer()


@app.command()
@torch.no_grad()
def answers(xquad: Path) -> None:
    """XQUAD is xquad.en.json. The peer cuts its windows with the tokenizer's own stride, and TorchMetrics scores it."""
    ours = raytrain.load(READER, overrides={"data.max_length": 384}).evaluate(xquad).metrics
    print(f"raytrain: exact match {100 * ours['exact_match']:.2f}, F1 {100 * ours['f1']:.2f}", flush=True)

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(READER)
    tokenizer, given, gold = transformers.AutoTokenizer.from_pretrained(READER), [], []
    cutting = {"truncation": "only_second", "max_length": 384, "stride": 128, "return_overflowing_tokens": True}
    for paragraph in (each for article in json.loads(xquad.read_bytes())["data"] for each in article["paragraphs"]):
        for question in paragraph["qas"]:
            candidates = []
            for window in tokenizer(question["question"].strip(), paragraph["context"], **cutting).encodings:
                found = model(torch.tensor([window.ids]))
                starts, ends = found.start_logits[0].tolist(), found.end_logits[0].tolist()
                inside = [place for place, side in enumerate(window.sequence_ids) if side == 1]
                spans = ((a, b) for n, a in enumerate(inside) for b in inside[n : n + 30])
                candidates += [(starts[a] + ends[b], window.offsets[a][0], window.offsets[b][1]) for a, b in spans]
            _, start, end = max(candidates)
            given.append({"id": question["id"], "prediction_text": paragraph["context"][start:end]})
            texts = [answer["text"] for answer in question["answers"]]
            gold.append({"id": question["id"], "answers": {"text": texts, "answer_start": []}})
    theirs = squad(given, gold)
    print(f"peer: exact match {theirs['exact_match']:.2f}, F1 {theirs['f1']:.2f}, on {len(gold):,} questions")


@app.command()
def translations(multi30k: Path, beams: int = 1) -> None:
    """MULTI30K has test_2016_flickr.en.gz and .de.gz. The peer is `generate` and sacreBLEU's `corpus_bleu`."""
    use = {"task": "translation", "options.template": PREFIX + "{text}", "options.num_beams": beams}
    ours = raytrain.load(TRANSLATOR, overrides=use).evaluate(f"{multi30k}/test_2016_flickr.{{en,de}}.gz")
    print(f"raytrain: BLEU {ours.metrics['bleu']:.2f}", flush=True)

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(TRANSLATOR)
    tokenizer, written = transformers.AutoTokenizer.from_pretrained(TRANSLATOR), []
    sources, references = (
        gzip.decompress((multi30k / f"test_2016_flickr.{side}.gz").read_bytes()).decode().splitlines()
        for side in ("en", "de")
    )
    for start in range(0, len(sources), 50):
        inputs = tokenizer([PREFIX + text for text in sources[start : start + 50]], padding=True, return_tensors="pt")
        rows = model.generate(**inputs, num_beams=beams, max_new_tokens=64)
        written += tokenizer.batch_decode(rows, skip_special_tokens=True)
    print(f"peer: BLEU {sacrebleu.corpus_bleu(written, [references]).score:.2f}, on {len(written):,} sentences")


if __name__ == "__main__":
    app()
