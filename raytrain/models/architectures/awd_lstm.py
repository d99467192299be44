"""AWD-LSTM (Merity, Keskar and Socher, 2018), with the classifier of ULMFiT (Howard and Ruder, 2018)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import transformers
from torch import nn
from torch.nn.functional import dropout
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, SequenceClassifierOutput

from raytrain.models.architectures.recurrent import (
    RecurrentModel,
    locked_dropout,
    mask_of,
    max_pooled,
    run_lstm,
    taken_from,
)
from raytrain.models.pooling import mean_pooled


class AwdLstmConfig(transformers.PreTrainedConfig):
    """The defaults are the paper's. `hidden_size` is the width of the embeddings and of the last layer."""

    model_type = "awd_lstm"

    vocab_size: int = 30522
    hidden_size: int = 400
    intermediate_size: int = 1150
    num_hidden_layers: int = 3
    weight_dropout: float = 0.5
    word_dropout: float = 0.1
    input_dropout: float = 0.65
    hidden_dropout: float = 0.3
    output_dropout: float = 0.4
    activation_penalty: float = 2.0
    change_penalty: float = 1.0
    classifier_size: int = 50
    classifier_dropout: float = 0.1
    tie_word_embeddings: bool = True
    use_cache: bool = False
    pad_token_id: int | None = 0
    bos_token_id: int | None = None
    eos_token_id: int | None = None


@dataclass
class AwdLstmOutput(BaseModelOutput):
    """In training, `penalty` is what a language model adds to its summed loss for large and for changing states."""

    penalty: torch.Tensor | None = None


class AwdLstmBase(RecurrentModel):
    config_class = AwdLstmConfig
    base_model_prefix = "awd_lstm"
    _input_embed_layer = "embeddings"


class AwdLstmModel(AwdLstmBase):
    """Gives a state for each token, from the tokens before it. Rows may be padded on either side."""

    def __init__(self, config: AwdLstmConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        widths = [config.hidden_size, *[config.intermediate_size] * (config.num_hidden_layers - 1), config.hidden_size]
        self.layers = nn.ModuleList(nn.LSTM(*widths[n : n + 2], batch_first=True) for n in range(len(widths) - 1))
        self.post_init()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> AwdLstmOutput:
        config = self.config
        mask = mask_of(input_ids, attention_mask)
        embedded = self.embeddings(input_ids)
        if self.training and config.word_dropout:
            embedded = embedded * dropout(embedded.new_ones(config.vocab_size, 1), config.word_dropout)[input_ids]
        # Any padding on the left is moved to the right while the layers read.
        places = torch.ones_like(mask).cumsum(dim=1) - 1
        lead = (mask.cumsum(dim=1) == 0).sum(dim=1, keepdim=True)
        states = [taken_from(embedded, (places + lead) % mask.shape[1])]
        for number, layer in enumerate(self.layers):
            rate = config.hidden_dropout if number else config.input_dropout
            states.append(self._read(layer, locked_dropout(states[-1], rate, self.training)))
        states = [taken_from(each, (places - lead + mask.shape[1]) % mask.shape[1]) for each in states]
        last = locked_dropout(states[-1], config.output_dropout, self.training)
        penalty = None
        if self.training:
            sizes = last.float().square().mean(dim=2) * mask
            changes = states[-1].float().diff(dim=1).square().mean(dim=2) * mask[:, 1:] * mask[:, :-1]
            penalty = config.activation_penalty * sizes.sum() + config.change_penalty * changes.sum()
        return AwdLstmOutput(last_hidden_state=last, hidden_states=tuple(states), penalty=penalty)

    def _read(self, layer: Any, states: torch.Tensor) -> torch.Tensor:
        if not (self.training and self.config.weight_dropout):
            return run_lstm(layer, states)
        return run_lstm(layer, states, weight_hh_l0=dropout(layer.weight_hh_l0, self.config.weight_dropout))


class AwdLstmForCausalLM(AwdLstmBase, transformers.GenerationMixin):
    """It keeps no state between calls, so it reads the whole text again for each token that it writes."""

    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "awd_lstm.embeddings.weight"}

    def __init__(self, config: AwdLstmConfig) -> None:
        super().__init__(config)
        self.awd_lstm = AwdLstmModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        read = self.awd_lstm(input_ids, attention_mask)
        return CausalLMOutputWithPast(logits=self.lm_head(read.last_hidden_state), hidden_states=read.hidden_states)


class AwdLstmForSequenceClassification(AwdLstmBase):
    """Classifies from the last, the largest and the mean states. ULMFiT's BatchNorm is a LayerNorm here."""

    def __init__(self, config: AwdLstmConfig) -> None:
        super().__init__(config)
        self.awd_lstm = AwdLstmModel(config)
        self.pre_classifier = nn.Linear(3 * config.hidden_size, config.classifier_size)
        self.dropout = nn.Dropout(config.classifier_dropout)
        self.classifier = nn.Linear(config.classifier_size, config.num_labels)
        self.post_init()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        read = self.awd_lstm(input_ids, attention_mask)
        mask = mask_of(input_ids, attention_mask)
        states = read.last_hidden_state
        last = taken_from(states, (torch.ones_like(mask).cumsum(dim=1) * mask).argmax(dim=1, keepdim=True))[:, 0]
        mean = mean_pooled(states, mask)
        parts = (last, max_pooled(states, mask), mean)
        pooled = torch.cat([nn.functional.layer_norm(each, (self.config.hidden_size,)) for each in parts], dim=1)
        logits = self.classifier(self.dropout(self.pre_classifier(pooled).relu()))
        return SequenceClassifierOutput(logits=logits, hidden_states=read.hidden_states)


transformers.AutoConfig.register("awd_lstm", AwdLstmConfig)
transformers.AutoModel.register(AwdLstmConfig, AwdLstmModel)
transformers.AutoModelForCausalLM.register(AwdLstmConfig, AwdLstmForCausalLM)
transformers.AutoModelForSequenceClassification.register(AwdLstmConfig, AwdLstmForSequenceClassification)
