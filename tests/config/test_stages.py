import pytest

from raytrain import InputError
from raytrain.config.stages import jobs_from, with_models

TOP = """\
task: classification
model: big
config: {num_hidden_layers: 2}
data: {train: train.csv, split: {dev: 0.1}, label: kind}
train: {epochs: 2, lr: 1e-4}
stages:
"""


def test_a_stage_inherits_the_top_level_key_by_key(project):
    stages = """\
  teacher:
  student: {model: small, train: {steps: 5}, data: {dev: dev.csv}, distill: {teacher: "@teacher", unlabeled: pool.txt}}
  release: {export: {}}
"""
    file = project.write("a.yaml", TOP + stages)
    teacher, student, release = jobs_from(file, ["train.seed=3", "stages.student.train.lr=0.5"])
    assert (teacher.path, teacher.model, teacher.config, teacher.train.epochs) == (
        "a/teacher",
        "big",
        {"num_hidden_layers": 2},
        2,
    )
    assert (student.config, student.train.epochs, student.train.steps) == ({}, None, 5)
    assert [(job.train.seed, job.train.lr) for job in (teacher, student)] == [(3, 1e-4), (3, 0.5)]
    assert student.distill.unlabeled == (str(project.folder / "pool.txt"),) and student.data.label == "kind"
    assert (release.export.model, release.distill, release.data) == ("@student", None, student.data)
    resolved = with_models(release, {"student": "/there"})
    assert resolved.model == resolved.export.model == "/there"


@pytest.mark.parametrize(
    ("stages", "said"),
    [
        ('  a: {model: "@b"}\n  b:\n', "does not come before"),
        ('  teacher:\n  b: {distill: {teacher: "@techer"}}\n', "Did you mean teacher"),
        ("  a: {train: {lrr: 1}}\n", r"stage a: unknown key train\.lrr"),
        ("  a: {distill: {teacher: x, unlabelled: y}}\n", r"Did you mean distill\.unlabeled"),
        ("  ../up:\n", "a stage's name"),
        ("  model:\n", "a stage's name"),
        ("  a:\n  A:\n", "letter case"),
        ("  a: {storage: elsewhere}\n", "top of the file"),
        ("  a: 3\n", "expected keys"),
        ("  - a\n", "a name for each stage"),
    ],
)
def test_mistakes(project, stages, said):
    with pytest.raises(InputError, match=said):
        jobs_from(project.write("a.yaml", TOP + stages))


def test_an_override_for_a_stage_that_is_not_there(project):
    with pytest.raises(InputError, match="Did you mean student"):
        jobs_from(project.write("a.yaml", TOP + "  student:\n"), ["stages.studnet.train.lr=1"])


def test_a_stage_may_not_set_both_steps_and_epochs(project):
    with pytest.raises(InputError, match=r"stage only: train\.epochs and train\.steps"):
        jobs_from(project.write("a.yaml", TOP + "  only: {train: {steps: 5, epochs: 1}}"))


@pytest.mark.parametrize(("vocabulary", "config"), [("{kind: bpe, size: 300}", {"num_hidden_layers": 2}), ("null", {})])
def test_only_a_stage_that_makes_a_vocabulary_passes_its_config_on(project, vocabulary, config):
    stages = f'  first: {{vocabulary: {vocabulary}}}\n  second: {{model: "@first"}}\n'
    _, second = jobs_from(project.write("a.yaml", TOP + stages))
    assert second.config == config
