"""The export of a model that writes, on llama.cpp's own server."""

import shutil
from pathlib import Path

import pytest
import torch

import raytrain
from raytrain import InputError
from raytrain.errors import ExportError
from raytrain.inference import gguf_file, llama_cpp
from tests.rigs import corpora, templates
from tests.rigs.project import changed, run

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def exporting(project, model, task="chat", **keys):
    return changed(project.job(task, (6, 6)), model=str(model), gguf={"tokens": 40} | keys)


def test_llama_cpp_chats_as_the_original_does(project, trained):
    result = run(exporting(project, trained("chat")))
    assert result.report["loss in llama.cpp"] == pytest.approx(result.report["loss of the original"], abs=0.02)
    messages = corpora.chats(3, 1)[2]["messages"][:-1]
    with llama_cpp.running(Path(result.output, "model.gguf"), 256, 1, lambda: None) as server:
        reply = server._post("v1/chat/completions", messages=messages, temperature=0, max_tokens=20)
    (expected,) = raytrain.load(trained("chat")).predict([{"messages": messages}])
    assert reply["choices"][0]["message"]["content"] == expected["output"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_each_family_in_sixteen_bits(project, kind, settings):
    model = templates.model_of("smollm2", project.folder / kind, kind, initializer_range=0.3, **settings)
    report = run(exporting(project, model, "clm", int8=False)).report
    assert report["tokens compared"] == 40 and report["mean difference for a token"] < 0.02


def test_a_file_that_is_wrong_is_refused(project, trained, monkeypatch):
    write = gguf_file.write

    def with_another_norm(model, *arguments):
        with torch.no_grad():
            model.model.norm.weight *= 0.5
            write(model, *arguments)
            model.model.norm.weight *= 2

    monkeypatch.setattr(gguf_file, "write", with_another_norm)
    with pytest.raises(ExportError, match="the loss on dev is"):
        run(exporting(project, trained("chat")))
    assert not (project.folder / "runs/run/gguf").exists()


def test_what_cannot_be_exported(project, trained, monkeypatch):
    with pytest.raises(InputError, match="convert_hf_to_gguf"):
        raytrain.check(exporting(project, trained("completion")))
    with pytest.raises(InputError, match="causal models that write"):
        raytrain.check(exporting(project, trained("translation")))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="not on the PATH"):
        raytrain.check(exporting(project, trained("chat")))
