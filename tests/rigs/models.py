"""Hugging Face folders with real tokenizers and a few thousand weights, made without a hub."""

import json
import string

import tokenizers
import torch
import transformers

from raytrain.models.hf import make_config, save_model
from tests.rigs.corpora import WORDS

SIZE = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 130}
SIZE["initializer_range"] = 0.1  # the usual 0.02 is for models 20 times as wide
SIGNS = string.ascii_lowercase + string.digits + string.punctuation


def wordpiece(words=WORDS):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *SIGNS, *(f"##{sign}" for sign in SIGNS), *words]
    return transformers.BertTokenizer(vocab={piece: number for number, piece in enumerate(dict.fromkeys(pieces))})


def byte_pairs(cls, specials):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([" " + " ".join(WORDS)] * 2, 500, special_tokens=specials, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    return cls(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])


def unigram():
    specials = [(token, 0.0) for token in ("<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]")]
    return transformers.AlbertTokenizer(vocab=specials + _unigram_pieces(), do_lower_case=False)


def with_sentinels():
    pieces = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")] + _unigram_pieces()
    return transformers.T5Tokenizer(vocab=pieces + [(f"<extra_id_{n}>", 0.0) for n in range(12)], extra_ids=12)


def _unigram_pieces():
    return [(f"▁{word}", -2.0) for word in WORDS] + [(sign, -5.0) for sign in f"▁{SIGNS}{string.ascii_uppercase}"]


def _xlnet():
    specials = [(token, 0.0) for token in ("<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>")]
    return transformers.XLNetTokenizer(vocab=specials + _unigram_pieces())


def _roberta():
    return byte_pairs(transformers.RobertaTokenizer, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])


CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chatting():
    trained = tokenizers.ByteLevelBPETokenizer()
    words = " ".join([*WORDS, "\nuser\nassistant\nsystem\n"])
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trained.train_from_iterator([f" {words}", *WORDS] * 2, 600, special_tokens=specials, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.TokenizersBackend(tokenizer_object=backend, eos_token=specials[0], chat_template=CHATML)


_BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
_ELMO = {"intermediate_size": 48, "filters": [8, 16, 16], "max_characters": 8, "classifier_size": 24}
_ELMO["classifier_dropout"] = 0.1
_AWD_LSTM = {f"{kind}_dropout": 0.05 for kind in ("weight", "word", "input", "hidden", "output")}
_AWD_LSTM |= {"intermediate_size": 48, "num_hidden_layers": 2}
_LLAMA = {"intermediate_size": 63, "num_hidden_layers": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
KINDS = {
    "t5": (with_sentinels, "AutoModelForSeq2SeqLM", {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 1}),
    "bart": (_roberta, "AutoModelForSeq2SeqLM", _BART | {"init_std": 0.1}),
    "bert": (wordpiece, "AutoModelForMaskedLM", {"intermediate_size": 64}),
    "distilbert": (wordpiece, "AutoModelForMaskedLM", {"hidden_dim": 64}),
    "albert": (unigram, "AutoModelForMaskedLM", {"intermediate_size": 64, "embedding_size": 16}),
    "roberta": (_roberta, "AutoModelForMaskedLM", {"intermediate_size": 64}),
    "electra": (wordpiece, "AutoModelForPreTraining", {"intermediate_size": 64, "embedding_size": 32}),
    "xlnet": (_xlnet, "AutoModelForCausalLM", {"d_inner": 64, "d_head": 16}),
    "gpt2": (lambda: byte_pairs(transformers.GPT2Tokenizer, ["<|endoftext|>"]), "AutoModelForCausalLM", {}),
    "llama": (chatting, "AutoModelForCausalLM", _LLAMA),
    "bilstm": (wordpiece, "AutoModel", {"embedding_size": 16}),
    "awd_lstm": (wordpiece, "AutoModelForCausalLM", _AWD_LSTM),
    "elmo": (wordpiece, "AutoModelForPreTraining", _ELMO),
}


class Models:
    """`models["bert"]` is a folder, made when first asked for."""

    def __init__(self, folder):
        self._folder = folder

    def __getitem__(self, kind):
        if not (folder := self._folder / kind).exists():
            make_tokenizer, head, settings = KINDS[kind]
            tokenizer = make_tokenizer()
            ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
            size = {key: value for key, value in SIZE.items() if (kind, key) != ("xlnet", "max_position_embeddings")}
            if kind == "elmo":
                ids["spellings"] = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
            config = make_config(kind, vocab_size=len(tokenizer), **size | settings, **ids)
            torch.manual_seed(0)
            save_model(getattr(transformers, head).from_config(config), folder)
            tokenizer.save_pretrained(folder)
        return folder
