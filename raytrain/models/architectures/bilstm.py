"""A bidirectional LSTM over a tokenizer's tokens: a small student for tagging or classifying many texts."""

from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_outputs import BaseModelOutput, SequenceClassifierOutput, TokenClassifierOutput

from raytrain.models.architectures.recurrent import BidirectionalLstm, RecurrentModel, mask_of, max_pooled


class BiLstmConfig(transformers.PreTrainedConfig):
    """The sizes are those of the student of Farina et al. (2023). `hidden_size` covers both directions."""

    model_type = "bilstm"

    vocab_size: int = 30522
    embedding_size: int = 100
    hidden_size: int = 400
    num_hidden_layers: int = 1
    dropout: float = 0.3
    pad_token_id: int | None = 0
    bos_token_id: int | None = None
    eos_token_id: int | None = None


class BiLstmBase(RecurrentModel):
    config_class = BiLstmConfig
    base_model_prefix = "bilstm"
    _input_embed_layer = "embeddings"


class BiLstmModel(BiLstmBase):
    """Gives a state for each token. Rows are padded on the right."""

    def __init__(self, config: BiLstmConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.embedding_size)
        widths = [config.embedding_size] + [config.hidden_size] * (config.num_hidden_layers - 1)
        self.layers = nn.ModuleList(BidirectionalLstm(width, config.hidden_size) for width in widths)
        self.dropout = nn.Dropout(config.dropout)
        self.post_init()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        states = [self.embeddings(input_ids)]
        for layer in self.layers:
            states.append(layer(self.dropout(states[-1]), mask_of(input_ids, attention_mask)))
        return BaseModelOutput(last_hidden_state=self.dropout(states[-1]), hidden_states=tuple(states))


class BiLstmClassifier(BiLstmBase):
    """The base of the models for tasks."""

    def __init__(self, config: BiLstmConfig) -> None:
        super().__init__(config)
        self.bilstm = BiLstmModel(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()


class BiLstmForTokenClassification(BiLstmClassifier):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        read = self.bilstm(input_ids, attention_mask)
        return TokenClassifierOutput(logits=self.classifier(read.last_hidden_state), hidden_states=read.hidden_states)


class BiLstmForSequenceClassification(BiLstmClassifier):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        read = self.bilstm(input_ids, attention_mask)
        pooled = max_pooled(read.hidden_states[-1], mask_of(input_ids, attention_mask))
        logits = self.classifier(self.bilstm.dropout(pooled))
        return SequenceClassifierOutput(logits=logits, hidden_states=read.hidden_states)


transformers.AutoConfig.register("bilstm", BiLstmConfig)
transformers.AutoModel.register(BiLstmConfig, BiLstmModel)
transformers.AutoModelForTokenClassification.register(BiLstmConfig, BiLstmForTokenClassification)
transformers.AutoModelForSequenceClassification.register(BiLstmConfig, BiLstmForSequenceClassification)
