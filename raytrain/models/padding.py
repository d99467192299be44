"""The pad token of a decoder that classifies.

Such a model reads each row at its last token that is not the config's `pad_token_id`, and never looks at the attention
mask for that. So rows must be padded with that very id, or the answer to a text depends on the longest text in its
batch.
"""

from typing import Any

import numpy as np

from raytrain.data.tokenizer import Tokenizer
from raytrain.models import hf


def reads_the_last_token(head: str, config: Any) -> bool:
    """Return whether this head on this model is a decoder that classifies."""
    is_decoder = hf.has_head("AutoModelForCausalLM", config) and not hf.is_encoder(config)
    return head == "AutoModelForSequenceClassification" and is_decoder and not hf.has_decoder(config)


def agree_on_padding(tokenizer: Any, pad_id: int | None) -> int:
    """Before training, give a transformers tokenizer the pad token that the config is to name, and return its id.

    `pad_id` is the config's own. It stays only if it is a special token, since making an ordinary token special would
    change how texts are tokenized. If it is replaced, the model goes on reading the very last token, as it did.
    """
    last = tokenizer("a")["input_ids"][-1]
    specials = [each for each in (tokenizer.pad_token_id, *sorted(tokenizer.all_special_ids)) if each is not None]
    chosen = pad_id if pad_id in specials else next((each for each in specials if each != last), last)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(chosen)
    if last != tokenizer.cls_token_id:  # XLNet reads the last position, and is padded on the left
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    return int(tokenizer.pad_token_id)


def follow_the_config(tokenizer: Tokenizer, config: Any) -> None:
    """Pad as a trained model's config says, so that a text gets the same answer in any batch as it does alone."""
    if config.pad_token_id not in range(config.vocab_size):  # then a lone text is read at its very last token
        last = tokenizer.add_special_tokens(np.array([-1]))["input_ids"][-1]
        config.pad_token_id = next(each for each in (tokenizer.pad_id, 0, 1) if each != last)
    tokenizer.pad_id = config.pad_token_id


def accept_any_padding(model: Any) -> None:
    """Make the model replace any padding with its own pad token.

    A teacher is given its student's rows, and an export those of any program.
    """

    def repad(_model: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        ids = kwargs.get("input_ids")
        mask = kwargs.get("attention_mask")
        if ids is not None and mask is not None:
            kwargs["input_ids"] = ids.masked_fill(mask == 0, model.config.pad_token_id)

    model.register_forward_pre_hook(repad, with_kwargs=True)


def faults_of_the_first_rules(head: str, tokenizer: Tokenizer, config: Any) -> list[str]:
    """Return a warning if the first release, which never made the pad tokens agree, trains this model wrongly."""
    if not reads_the_last_token(head, config) or config.pad_token_id == tokenizer.pretrained.pad_token_id:
        return []
    return ["Its config and its tokenizer name different pad tokens, so training reads most texts at their padding."]
