"""What each kind of job reads, encodes, learns and scores. A task is one file and one line below."""

import importlib
from typing import TYPE_CHECKING

from raytrain.config.validation import suggest
from raytrain.errors import InputError

if TYPE_CHECKING:
    from raytrain.tasks.core.task import Task

BUILT_IN = {
    "classification": "raytrain.tasks.classification:Classification",
    "multi_label": "raytrain.tasks.multi_label:MultiLabel",
    "regression": "raytrain.tasks.regression:Regression",
    "ner": "raytrain.tasks.ner:EntityRecognition",
    "domain_ner": "raytrain.tasks.domain_ner:DomainEntityRecognition",
    "sentscore": "raytrain.tasks.sentscore:SentScore",
    "spans": "raytrain.tasks.spans:Spans",
    "relations": "raytrain.tasks.relations:Relations",
    "linking": "raytrain.tasks.linking:Linking",
    "entity_linking": "raytrain.tasks.entity_linking:EntityLinking",
    "multiple_choice": "raytrain.tasks.multiple_choice:MultipleChoice",
    "question_answering": "raytrain.tasks.question_answering:QuestionAnswering",
    "factoid": "raytrain.tasks.factoid:Factoid",
    "question_generation": "raytrain.tasks.question_generation:QuestionGeneration",
    "retrieval": "raytrain.tasks.retrieval:Retrieval",
    "search": "raytrain.tasks.search:Search",
    "passage_search": "raytrain.tasks.passage_search:PassageSearch",
    "link_prediction": "raytrain.tasks.link_prediction:LinkPrediction",
    "kepler": "raytrain.tasks.kepler:Kepler",
    "graph_classification": "raytrain.tasks.graph_classification:GraphClassification",
    "graph_qa": "raytrain.tasks.graph_qa:GraphQuestionAnswering",
    "extractive_summarization": "raytrain.tasks.extractive_summarization:ExtractiveSummarization",
    "summarization": "raytrain.tasks.seq2seq:Summarization",
    "translation": "raytrain.tasks.seq2seq:Translation",
    "seq2seq": "raytrain.tasks.seq2seq:SequenceToSequence",
    "multitask": "raytrain.tasks.multitask:Multitask",
    "completion": "raytrain.tasks.completion:Completion",
    "chat": "raytrain.tasks.chat:Chat",
    "preference": "raytrain.tasks.preference:Preference",
    "prompted": "raytrain.tasks.prompted:Prompted",
    "mlm": "raytrain.tasks.mlm:MaskedLanguageModel",
    "clm": "raytrain.tasks.clm:CausalLanguageModel",
    "bilm": "raytrain.tasks.bilm:BidirectionalLanguageModel",
    "mlm_nsp": "raytrain.tasks.sentence_pairs:NextSentence",
    "mlm_sop": "raytrain.tasks.sentence_pairs:SentenceOrder",
    "spanbert": "raytrain.tasks.spanbert:SpanBert",
    "electra": "raytrain.tasks.electra:Electra",
    "permutation": "raytrain.tasks.permutation:PermutationLanguageModel",
    "span_corruption": "raytrain.tasks.denoising:SpanCorruption",
    "infilling": "raytrain.tasks.denoising:Infilling",
    "mass": "raytrain.tasks.mass:Mass",
    "back_translation": "raytrain.tasks.back_translation:BackTranslation",
    "word_by_word": "raytrain.tasks.word_by_word:WordByWord",
}


def task_class(name: str) -> "type[Task]":
    """Return a built-in task's class by its name, or a user's by `package.module:Class`."""
    module, colon, attribute = BUILT_IN.get(name.lower(), name).partition(":")
    if not colon:
        raise InputError(
            f"Unknown task {name!r}.{suggest(name, BUILT_IN)} "
            f"Choose from {', '.join(BUILT_IN)}, or name your own as package.module:Class."
        )
    from raytrain.tasks.core.overrides import add_newer_options
    from raytrain.tasks.core.task import Task

    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(f"Cannot import the task {name}: {error}. Is its folder on PYTHONPATH?") from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"{name} is not a subclass of raytrain.Task.")
    add_newer_options(found)
    return found
