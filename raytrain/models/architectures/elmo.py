"""ELMo (Peters et al., 2018): a language model in each direction, and a task that learns a mix of their layers."""

from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.functional import layer_norm
from transformers import initialization as init
from transformers.modeling_outputs import (
    BaseModelOutput,
    CausalLMOutput,
    SequenceClassifierOutput,
    TokenClassifierOutput,
)

from raytrain.models.architectures.recurrent import (
    BidirectionalLstm,
    RecurrentModel,
    mask_of,
    max_pooled,
    reversed_texts,
    run_lstm,
)

_NO_BYTE, _START, _END = 256, 257, 258


class ElmoConfig(transformers.PreTrainedConfig):
    """The defaults are the paper's. `hidden_size` covers both directions."""

    model_type = "elmo"

    vocab_size: int = 30522
    spellings: list[str] | None = None
    """The text of each token, whose bytes the model reads. raytrain fills it in from the tokenizer."""
    max_characters: int = 20
    character_size: int = 16
    filters: tuple[int, ...] | list[int] = (32, 32, 64, 128, 256, 512, 1024)
    """The number of convolutions that are 1 byte wide, 2 bytes wide, and so on."""
    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 2
    dropout: float = 0.1
    frozen: bool = True
    """Whether a task leaves the language models as they are."""
    classifier_size: int = 400
    classifier_dropout: float = 0.5
    pad_token_id: int | None = 0
    bos_token_id: int | None = None
    eos_token_id: int | None = None


class ElmoBase(RecurrentModel):
    config_class = ElmoConfig
    base_model_prefix = "elmo"

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, TaskEncoder):
            init.zeros_(module.mix)
            init.ones_(module.scale)
        elif isinstance(module, nn.Embedding):
            init.uniform_(module.weight, -1, 1)

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.embeddings.characters


class CharacterEncoder(nn.Module):
    """Makes a token's vector from its bytes, with convolutions, two highway layers and a projection."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        self._spellings = config.spellings or []
        self._length = max(config.max_characters, len(config.filters))
        self.characters = nn.Embedding(_END + 1, config.character_size)
        self.convolutions = nn.ModuleDict(
            {
                str(width): nn.Conv1d(config.character_size, count, width)
                for width, count in enumerate(config.filters, 1)
            }
        )
        width = sum(config.filters)
        self.highways = nn.Sequential(nn.Linear(width, 2 * width), nn.Linear(width, 2 * width))
        self.projection = nn.Linear(width, config.hidden_size // 2)
        self._tables: dict[torch.device, torch.Tensor] = {}

    def _bytes_on(self, device: torch.device) -> torch.Tensor:
        """Return a row of bytes for each token. It follows from the config, so it is not saved with the weights."""
        if device not in self._tables:
            rows = [[_START, *token.encode()[: self._length - 2], _END] for token in self._spellings]
            table = torch.tensor([row + [_NO_BYTE] * (self._length - len(row)) for row in rows])
            self._tables[device] = table.to(device, non_blocking=True)
        return self._tables[device]

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        spelt = self.characters(self._bytes_on(input_ids.device)[input_ids.flatten()]).transpose(1, 2)
        # The paper has neither norm. Without them all tokens start out alike, and a small model often fails to learn.
        maxima = [each(spelt).amax(dim=2) for each in self.convolutions.values()]
        states = torch.cat([layer_norm(each, (int(each.shape[1]),)) for each in maxima], dim=1)
        for highway in self.highways:
            changed, gate = highway(states).chunk(2, dim=1)
            carried = (gate + 1).sigmoid()
            states = carried * states + (1 - carried) * changed.relu()
        vectors = layer_norm(self.projection(states), (self.projection.out_features,))
        return vectors.view(input_ids.shape[0], input_ids.shape[1], -1)


class ElmoLayer(nn.Module):
    """One layer of each language model. Neither direction ever sees the other's states."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        width = config.hidden_size // 2
        self.forwards, self.backwards = (nn.LSTM(width, config.intermediate_size, batch_first=True) for _ in range(2))
        self.forward_projection = nn.Linear(config.intermediate_size, width, bias=False)
        self.backward_projection = nn.Linear(config.intermediate_size, width, bias=False)

    def forward(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        forwards, backwards = states.chunk(2, dim=2)
        forwards = self.forward_projection(run_lstm(self.forwards, forwards))
        backwards = self.backward_projection(run_lstm(self.backwards, reversed_texts(backwards, mask)))
        return torch.cat([forwards, reversed_texts(backwards, mask)], dim=2)


class ElmoModel(ElmoBase):
    """The first half of a state has read the text up to its token, and the second from its end back to that token."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__(config)
        self.embeddings = CharacterEncoder(config)
        self.layers = nn.ModuleList(ElmoLayer(config) for _ in range(config.num_hidden_layers))
        self.dropout = nn.Dropout(config.dropout)
        self.post_init()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        states = [self.embeddings(input_ids).repeat(1, 1, 2)]
        for number, layer in enumerate(self.layers):
            read = layer(self.dropout(states[-1]), mask_of(input_ids, attention_mask))
            states.append(read + states[-1] if number else read)
        return BaseModelOutput(last_hidden_state=states[-1], hidden_states=tuple(states))


class ElmoForPreTraining(ElmoBase):
    """Its logits for a row of N tokens are N for the next token, and then N for the one before."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__(config)
        self.elmo = ElmoModel(config)
        self.lm_head = nn.Linear(config.hidden_size // 2, config.vocab_size)
        self.post_init()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        states = self.elmo.dropout(self.elmo(input_ids, attention_mask).last_hidden_state)
        return CausalLMOutput(logits=self.lm_head(torch.cat(states.chunk(2, dim=2), dim=1)))


class TaskEncoder(nn.Module):
    """A learnt softmax mix of ELMo's normalised layers, times a scale, and a bidirectional LSTM over that."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.zeros(config.num_hidden_layers + 1))
        self.scale = nn.Parameter(torch.ones(1))
        self.dropout = nn.Dropout(config.classifier_dropout)
        self.lstm = BidirectionalLstm(config.hidden_size, config.classifier_size)
        self._width = config.hidden_size

    def forward(self, layers: tuple[torch.Tensor, ...], mask: torch.Tensor) -> torch.Tensor:
        normalized = layer_norm(torch.stack(layers), (self._width,))
        mixed = self.scale * (self.mix.softmax(dim=0)[:, None, None, None] * normalized).sum(dim=0)
        return self.lstm(self.dropout(mixed), mask)


class ElmoClassifier(ElmoBase):
    """The base of the models for tasks."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__(config)
        self.elmo = ElmoModel(config)
        self.task_encoder = TaskEncoder(config)
        self.classifier = nn.Linear(config.classifier_size, config.num_labels)
        self.post_init()

    def frozen_modules(self) -> list[nn.Module]:
        """Return the parts that do not learn. `build_model` asks for these."""
        return [self.elmo] if self.config.frozen else []

    def _states(self, input_ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the states of ELMo's layers, and then those of the task's own."""
        layers = self.elmo(input_ids, mask).hidden_states
        return *layers, self.task_encoder(layers, mask)


class ElmoForTokenClassification(ElmoClassifier):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        states = self._states(input_ids, mask_of(input_ids, attention_mask))
        return TokenClassifierOutput(logits=self.classifier(states[-1]), hidden_states=states)


class ElmoForSequenceClassification(ElmoClassifier):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_: Any) -> Any:
        mask = mask_of(input_ids, attention_mask)
        states = self._states(input_ids, mask)
        return SequenceClassifierOutput(logits=self.classifier(max_pooled(states[-1], mask)), hidden_states=states)


transformers.AutoConfig.register("elmo", ElmoConfig)
transformers.AutoModel.register(ElmoConfig, ElmoModel)
transformers.AutoModelForPreTraining.register(ElmoConfig, ElmoForPreTraining)
transformers.AutoModelForTokenClassification.register(ElmoConfig, ElmoForTokenClassification)
transformers.AutoModelForSequenceClassification.register(ElmoConfig, ElmoForSequenceClassification)
