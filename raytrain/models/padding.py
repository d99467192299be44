"""A decoder that classifies reads each row at its last token that is not the config's `pad_token_id`.

It never looks at the attention mask for that. So rows must be padded with that very id, or the answer to a text depends
on the longest text in its batch.
"""

from typing import Any

import numpy as np

from raytrain.data.tokenizer import Tokenizer
from raytrain.models import hf
from raytrain.tasks.core.task import Task


def reads_the_last_token(head: str, config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    is_decoder = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not hf.is_encoder(config)
    return head == "AutoModelForSequenceClassification" and is_decoder and not hf.has_decoder(config)


def agree_on_padding(tokenizer: Any, pad_id: int | None) -> int:
    """For training. Give a Hugging Face tokenizer the pad token that the config is to name, and return its id.

    `pad_id` is the config's own. It stays if it is a special token, since making one of an ordinary piece would change
    how texts are cut. If it goes, the model goes on reading the very last token, as it did.
    """
    last = tokenizer("a")["input_ids"][-1]
    specials = [each for each in (tokenizer.pad_token_id, *sorted(tokenizer.all_special_ids)) if each is not None]
    chosen = pad_id if pad_id in specials else next((each for each in specials if each != last), last)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(chosen)
    if last != tokenizer.cls_token_id:  # XLNet reads the last position, and is padded on the left
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    return int(tokenizer.pad_token_id)


def follow_the_config(tokenizer: Tokenizer, config: Any) -> None:
    """For a trained model, whose answer in any batch is to be the one that transformers gives to a text alone."""
    if config.pad_token_id not in range(config.vocab_size):  # then that is read at its very last token
        last = tokenizer.add_special_tokens(np.array([-1]))["input_ids"][-1]
        config.pad_token_id = next(each for each in (tokenizer.pad_id, 0, 1) if each != last)
    tokenizer.pad_id = config.pad_token_id


def accept_any_padding(model: Any) -> None:
    """A teacher is given its student's rows, and an export those of any program."""

    def repad(_model: Any, _arguments: Any, named: dict[str, Any]) -> None:
        if (ids := named.get("input_ids")) is not None and (mask := named.get("attention_mask")) is not None:
            named["input_ids"] = ids.masked_fill(mask == 0, model.config.pad_token_id)

    model.register_forward_pre_hook(repad, with_kwargs=True)


def faults_of_the_first_rules(task: Task, config: Any) -> list[str]:
    if not reads_the_last_token(task.head, config) or config.pad_token_id == task.tokenizer.pretrained.pad_token_id:
        return []
    return ["Its config and its tokenizer name different pad tokens, so training reads most texts at their padding."]
