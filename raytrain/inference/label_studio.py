"""Predictions as the tasks that Label Studio imports, each with one pre-annotation."""

import statistics
from dataclasses import dataclass
from typing import Any

from raytrain.data.records import Record
from raytrain.errors import InputError

Tree = dict[str, Any]


@dataclass(frozen=True)
class PreAnnotations:
    """Pre-annotations are predictions that Label Studio shows to a person for review.

    The kind of result follows from the keys of the prediction, so this works for a user's own task too.
    """

    model: str
    from_name: str
    """This is the name of the project's control, such as its `<Labels>`."""
    to_name: str
    """This is the name of the project's `<Text>`."""

    def task_for(self, record: Record, kept: Tree, answer: Tree) -> Tree:
        """Return the Label Studio task for a record, given its kept cells and its prediction."""
        texts, results = self._texts_and_results(record, answer)
        prediction: Tree = {"model_version": self._version, "result": results}
        scores = [each["score"] for each in results if "score" in each]
        if scores:
            prediction["score"] = statistics.fmean(scores)
        others = {key: answer[key] for key in ("probabilities", "truncated", "source", "passage") if key in answer}
        own = texts | others
        carried = {name if own.get(name, cell) == cell else f"input_{name}": cell for name, cell in kept.items()}
        return {"data": carried | own, "predictions": [prediction]}

    @property
    def _version(self) -> str:
        """Return the name of the run or of the model, without the path that leads to it."""
        return self.model.rstrip("/").removesuffix("/model").rpartition("/")[2]

    def _texts_and_results(self, record: Record, answer: Tree) -> tuple[Tree, list[Tree]]:
        texts: Tree = {"text": record.text}
        if record.pair is not None:
            texts["text_pair"] = record.pair
        match answer:
            case {"entities": entities}:
                return {"text": record.text}, [self._span(n, each) for n, each in enumerate(entities)]
            case {"relations": relations}:
                return texts, self._relations(record, relations)
            case {"answer": text, "start": _, "end": _} if record.pair is not None:
                spans = [self._span(0, answer | {"label": "Answer", "text": text})] if text else []
                return {"question": record.text, "text": record.pair}, spans
            case {"choice": None}:
                return texts, []
            case {"choice": choice, "scores": scores}:
                choices = [{"value": each} for each in record.extra]
                return texts | {"choices": choices}, [self._result("choices", {"choices": [choice]}, max(scores))]
            case {"label": label}:
                return texts, [self._result("choices", {"choices": [label]}, answer.get("score"))]
            case {"labels": labels, "scores": scores}:
                return texts, [self._result("choices", {"choices": labels}, min(scores))] if labels else []
            case {"value": value}:
                return texts, [self._result("number", {"number": value})]
            case {"output": text} | {"answer": text}:
                return texts, [self._result("textarea", {"text": [text]}, answer.get("score"))]
        raise InputError(
            f"Label Studio has no pre-annotation for this model's predictions ({', '.join(answer)}). "
            "Name a .jsonl, .csv or .parquet file, or add --format jsonl."
        )

    def _relations(self, record: Record, relations: list[Tree]) -> list[Tree]:
        """Return the given entities and the arrows between them. A concept's arrows attach to its first mention."""
        results = []
        first_mention: dict[str, int] = {}
        for number, (start, end, label, concepts) in enumerate(record.extra):
            entity = {"start": start, "end": end, "text": record.text[start:end], "label": label}
            results.append(self._span(number, entity))
            for concept in concepts:
                first_mention.setdefault(concept, number)
        for each in relations:
            if "head" in each:
                head, tail = each["head"], each["tail"]
            else:
                head, tail = first_mention[each["head_concept"]], first_mention[each["tail_concept"]]
            arrow = {"type": "relation", "from_id": f"span{head}", "to_id": f"span{tail}", "direction": "right"}
            results.append(arrow | {"labels": [each["label"]], "score": each["score"]})
        return results

    def _span(self, number: int, entity: Tree) -> Tree:
        value = {key: entity[key] for key in ("start", "end", "text")} | {"labels": [entity["label"]]}
        return {"id": f"span{number}"} | self._result("labels", value, entity.get("score"))

    def _result(self, kind: str, value: Tree, score: float | None = None) -> Tree:
        result: Tree = {"from_name": self.from_name, "to_name": self.to_name, "type": kind, "value": value}
        return result if score is None else result | {"score": score}
