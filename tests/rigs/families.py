"""A tiny model of each of a dozen families, with the kind of tokenizer and the quirks that its real ones have."""

import json

import tokenizers
import torch
import transformers

from raytrain.models.hf import save_model
from tests.rigs import models
from tests.rigs.corpora import WORDS

SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}


def _pieces(*specials):
    return [(token, 0.0) for token in specials] + models._unigram_pieces()


def _xlm_roberta():
    return transformers.XLMRobertaTokenizer(vocab=[*_pieces("<s>", "<pad>", "</s>", "<unk>"), ("<mask>", 0.0)])


def _deberta():
    return transformers.DebertaV2Tokenizer(vocab=[*_pieces("[PAD]", "[CLS]", "[SEP]", "[UNK]"), ("[MASK]", 0.0)])


def _modernbert():
    """Byte pairs between BERT's special tokens, which come last, and no segments."""
    backend = tokenizers.Tokenizer.from_str(_gpt2().backend_tokenizer.to_str())
    specials = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
    backend.add_special_tokens(list(specials.values()))
    marks = [(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", marks
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials)


def _gpt2():
    return models.byte_pairs(transformers.GPT2Tokenizer, ["<|endoftext|>"])


def _llama():
    """SentencePiece's pairs with bytes to fall back on, a start token, no pad token, and padding on the left."""
    trained = tokenizers.SentencePieceBPETokenizer()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator([" ".join(WORDS)] * 2, 500, special_tokens=first, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    return transformers.LlamaTokenizer(vocab=model["vocab"], merges=merges, add_bos_token=True, padding_side="left")


def _qwen():
    """As in its chat models, the end of a turn is not the pad token."""
    tokenizer = models.byte_pairs(transformers.Qwen2Tokenizer, ["<|endoftext|>", "<|im_end|>"])
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    return tokenizer


_LAYER = {"intermediate_size": 32, "max_position_embeddings": 130}
_DEBERTA = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
_DEBERTA |= {"norm_rel_ebd": "layer_norm", "position_biased_input": False, "type_vocab_size": 0}
_DECODER = _LAYER | {"num_key_value_heads": 1}
_T5 = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0}
FAMILIES = {
    "bert": (models.wordpiece, "AutoModelForMaskedLM", _LAYER),
    "roberta": (models._roberta, "AutoModelForMaskedLM", _LAYER | {"type_vocab_size": 1}),
    "xlm-roberta": (_xlm_roberta, "AutoModelForMaskedLM", _LAYER | {"type_vocab_size": 1}),
    "deberta-v2": (_deberta, "AutoModelForMaskedLM", _LAYER | _DEBERTA | {"pooler_hidden_size": 16}),
    "modernbert": (_modernbert, "AutoModelForMaskedLM", _LAYER | {"local_attention": 8, "classifier_pooling": "mean"}),
    "longformer": (models._roberta, "AutoModelForMaskedLM", _LAYER | {"attention_window": [8, 16]}),
    "gpt2": (_gpt2, "AutoModelForCausalLM", {"n_positions": 130}),
    "llama": (_llama, "AutoModelForCausalLM", _DECODER | {"pad_token_id": 0}),
    "qwen2": (_qwen, "AutoModelForCausalLM", _DECODER | {"pad_token_id": None}),
    "t5": (models.with_sentinels, "AutoModelForSeq2SeqLM", _T5),
    "bart": (
        models._roberta,
        "AutoModelForSeq2SeqLM",
        models._BART | {"init_std": 0.2, "max_position_embeddings": 130},
    ),
    "xlnet": (models._xlnet, "AutoModelForCausalLM", {"d_inner": 32, "d_head": 8}),
}
"""By model type. DeBERTa-v3 goes by that of v2."""


def make(family, folder, head=None, tokenizer=None, **changes):
    """With `head`, it is a model for that task that was trained elsewhere."""
    make_tokenizer, usual_head, settings = FAMILIES[family]
    tokenizer = tokenizer or make_tokenizer()
    roles = ("pad", "bos", "eos", *(("cls", "sep") if family == "modernbert" else ()))
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in roles}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **(SIZE | ids | settings | changes))
    torch.manual_seed(0)
    save_model(getattr(transformers, head or usual_head).from_config(config), folder)
    tokenizer.save_pretrained(folder)
    return folder
