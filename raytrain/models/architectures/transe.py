"""The table of entity vectors that TransE learns. It reads no text: an input is an entity's number."""

from typing import Any

import tokenizers
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput


class TransEConfig(transformers.PreTrainedConfig):
    """`hidden_size` is the width of the vectors. The task sets `num_entities`."""

    model_type = "transe"

    hidden_size: int = 100
    num_entities: int = 1
    num_hidden_layers: int = 1
    initializer_range: float = 0.05
    vocab_size: int = 257
    pad_token_id: int | None = 0
    bos_token_id: int | None = None
    eos_token_id: int | None = None


class TransEModel(transformers.PreTrainedModel):
    config_class = TransEConfig
    _input_embed_layer = "embeddings"

    def __init__(self, config: TransEConfig) -> None:
        super().__init__(config)
        self.embeddings = torch.nn.Embedding(config.num_entities, config.hidden_size)
        self.post_init()

    def forward(self, input_ids: torch.Tensor, **_: Any) -> Any:
        return BaseModelOutput(last_hidden_state=self.embeddings(input_ids))


def make_tokenizer() -> Any:
    """Return the tokenizer that stands in a TransE model's folder, since every model folder has one."""
    tokens = ["<pad>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")


transformers.AutoConfig.register("transe", TransEConfig)
transformers.AutoModel.register(TransEConfig, TransEModel)
