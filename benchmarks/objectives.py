"""Held-out loss of each pretraining objective, before and after a short run of a small model from random weights."""

from pathlib import Path
from typing import Any

import typer

from benchmarks.rig import BERT_TINY, scratch
from raytrain import Result
from raytrain.config.loading import job_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.runner import run_job
from raytrain.runs.callbacks import Callback

SIZE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = SIZE | {"intermediate_size": 256}
CONFIGS = {
    "bert": ENCODER,
    "electra": ENCODER | {"embedding_size": 64},
    "xlnet": SIZE | {"d_inner": 256, "d_head": 32},
    "gpt2": SIZE,
    "t5": SIZE | {"d_ff": 256, "d_kv": 32, "num_decoder_layers": 2},
    "bart": SIZE | {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256},
}
OBJECTIVES = {
    "mlm": ("bert", {}),
    "mlm by word": ("bert", {"options": {"masking": "word"}}),
    "mlm by span": ("bert", {"options": {"masking": "span"}}),
    "mlm by term": ("bert", {"data.terms": "terms.txt"}),
    "spanbert": ("bert", {}),
    "mlm_nsp": ("bert", {}),
    "mlm_sop": ("bert", {}),
    "electra": ("electra", {}),
    "permutation": ("xlnet", {}),
    "clm": ("gpt2", {}),
    "span_corruption": ("t5", {}),
    "infilling": ("bart", {}),
    "mass": ("bart", {}),
}


def main(text: Path, steps: int = 200, only: str | None = None) -> None:
    """TEXT has a document on each line. Its capitalised words of eight letters or more serve as the terms."""
    with scratch() as storage:
        words = {word for word in text.read_text(encoding="utf-8").split() if word.istitle() and len(word) >= 8}
        Path(storage, "terms.txt").write_text("\n".join(sorted(words)), encoding="utf-8")

        def run(name: str, keys: dict[str, Any]) -> Result:
            data = {"root": storage, "train": str(text.absolute()), "split": {"dev": 0.05}, "max_length": 48}
            tree = {"name": name, "storage": storage, "weights": "random", "data": data}
            return run_job(job_from(tree, keys), Callback(), in_this_process)

        usual = run("usual", {"model": BERT_TINY, "vocabulary": {"kind": "wordpiece", "size": 2000}})
        with_sentinels = run("t5", {"model": "google-t5/t5-small", "vocabulary": {"kind": "unigram", "size": 2000}})
        for name, (model, keys) in OBJECTIVES.items():
            if only not in (None, name):
                continue
            keys = keys | {"task": name.split()[0], "model": model, "config": CONFIGS[model], "cluster.threads": 2}
            keys["tokenizer"] = (with_sentinels if model == "t5" else usual).model
            before = run(f"{name} before", keys | {"train": {"steps": 1, "lr": 1e-12}})
            after = run(name, keys | {"train": {"steps": steps, "lr": 3e-3, "micro_batch": 32, "eval_every": steps}})
            print(f"{name}: {before.metrics['dev']['loss']:.2f} to {after.metrics['dev']['loss']:.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
