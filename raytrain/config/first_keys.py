"""Dumps of sections for hashing, which stay the same when a section gains a key.

Hashes name runs, shared stages and caches. The keys of the first release are always part of them, and any other key
only when it is set to something but its default. So the default of a new key must mean what was done before it.
"""

from typing import Any

from raytrain.config.section import Section

_READING = (
    "text text_pair label target choices domain collection format encoding separator quoting columns records unit "
    "bad_rows"
)
_FIRST_KEYS = {
    "Job": (
        "name stage storage task options model weights init config tokenizer lowercase layers data lora distill export "
        "merge vocabulary corpus train cluster checkpoint"
    ),
    "Cluster": "workers cpus gpus threads replica backend",
    "Checkpoint": "every keep",
    "Train": (
        "epochs steps batch_size micro_batch phases optimizer lr schedule warmup parts layer_decay unfreeze "
        "weight_decay betas eps clip seed exact eval_every metric patience keep_best precision exchange compile "
        "activation_checkpointing zero offload"
    ),
    "ModelPart": "lr warmup",
    "Phase": "lr warmup share max_length batch_size micro_batch",
    "Lora": "rank alpha dropout targets",
    "Distill": "teacher unlabeled reading labels loss temperature gold hidden",
    "Export": "model max_drop int8",
    "Merge": "models method alpha examples statistics dev",
    "Vocabulary": "kind size megabytes",
    "Corpus": "deduplicate min_words max_words topics tldr",
    "Topics": "seeds count min_share documents",
    "ReadOptions": _READING,
    "MixtureSource": f"{_READING} weight root train",
    "Data": f"{_READING} root train mix dev test terms split max_length",
    "Split": "dev test group seed",
    "Collection": "corpus queries format by_position gains",
}
"""The keys that each section had in the first release, by the name of its class. Nothing is ever added to this."""


def stable_dump(section: Section) -> dict[str, Any]:
    """Return the section as JSON values, without the newer keys that are at their defaults."""
    return section.model_dump(mode="json", exclude=_newer_keys_at_default(section))


def _newer_keys_at_default(value: Any) -> dict[Any, Any]:
    """Return the keys to leave out of a dump, in the nested form that pydantic's `exclude` takes."""
    if isinstance(value, tuple):
        return {index: _newer_keys_at_default(each) for index, each in enumerate(value) if isinstance(each, Section)}
    if isinstance(value, dict):
        return {name: _newer_keys_at_default(each) for name, each in value.items() if isinstance(each, Section)}
    if not isinstance(value, Section):
        return {}
    first = {key for cls in type(value).__mro__ for key in _FIRST_KEYS.get(cls.__name__, "").split()}
    left_out: dict[Any, Any] = {}
    for name, each in value:
        field = type(value).model_fields.get(name)  # an extra section has none
        if field and name not in first and each == field.get_default(call_default_factory=True):
            left_out[name] = True
        elif inner := _newer_keys_at_default(each):
            left_out[name] = inner
    return left_out
