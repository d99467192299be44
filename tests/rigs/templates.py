"""Tiny models with the chat templates of real families, which come from the installed TRL."""

import re
from importlib.resources import files

import torch
import transformers

from raytrain.models.hf import save_model
from tests.rigs.models import chatting

ENDS = {
    "smollm2": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "phi3": "<|endoftext|>",
    "mistral_7b_v0_3": "</s>",
    "olmo3_instruct": "<|endoftext|>",
    "glm4moe": "<|endoftext|>",
    "smollm3": "<|im_end|>",
    "deepseekv3": "<\uff5cend▁of▁sentence\uff5c>",
}
_SPECIAL = r"<\|\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]"
_ORDINARY = r"</?(?:think|tool_call|tool_response)>|<\uff5c[\w▁]+\uff5c>"
"""Qwen's and DeepSeek's tokenizers have these as added tokens that are not special."""


def template_of(family):
    return (files("trl") / "chat_templates" / f"{family}.jinja").read_text(encoding="utf-8")


def tokenizer_of(family):
    tokenizer = chatting()
    tokenizer.chat_template = source = template_of(family)
    tokenizer.add_special_tokens({"eos_token": ENDS[family], "bos_token": "<s>", "pad_token": "<pad>"})
    tokenizer.add_tokens(sorted(set(re.findall(_SPECIAL, source))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(_ORDINARY, source)) - {ENDS[family]}))
    return tokenizer


def model_of(family, folder, kind="llama", **settings):
    tokenizer = tokenizer_of(family)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 2048}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes | ids | settings)
    torch.manual_seed(0)
    save_model(transformers.AutoModelForCausalLM.from_config(config), folder)
    tokenizer.save_pretrained(folder)
    return folder
