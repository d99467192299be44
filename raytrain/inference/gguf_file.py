"""Writing a causal model as one GGUF file, which llama.cpp and the programs built on it run."""

import json
from pathlib import Path
from typing import Any

import torch

from raytrain.errors import InputError
from raytrain.tasks.core.generation import Generation

FILE = "model.gguf"
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PRE_TOKENIZERS = {
    (): "gpt-2",
    ("Digits",): "smollm",
    (_CONTRACTIONS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_CONTRACTIONS + r"\p{N}" + _REST,): "qwen2",
}
"""llama.cpp's name for each way of splitting a text before its bytes are merged."""


def import_gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise InputError("The gguf stage needs the gguf library. Install raytrain[gguf].") from None
    return gguf


def refuse_what_cannot_be_written(config: Any, task: Generation) -> None:
    instead = "llama.cpp's own convert_hf_to_gguf.py may read the model's folder, which is a plain Hugging Face one."
    if config.model_type not in ARCHITECTURES:
        raise InputError(f"GGUF is written for {', '.join(ARCHITECTURES)}, and not for {config.model_type}. {instead}")
    kind = config.rope_parameters.get("rope_type", "default")
    if kind not in ("default", "llama3") or getattr(config, "sliding_window", None):
        raise InputError(f"GGUF is not written for a model with a sliding window or with {kind} positions. {instead}")
    if _pre_tokenizer(task) is None:
        raise InputError(f"GGUF is written for the tokenizers of GPT-2, SmolLM, Llama 3 and Qwen alone. {instead}")


def write(model: Any, task: Generation, file: Path, int8: bool) -> None:
    """Write the matrices in blocks of 8 bits, or else in 16 bits."""
    gguf = import_gguf()
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(file, architecture, use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if int8 else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    head_width = _add_shapes(writer, config)
    _add_tokenizer(writer, task, config.vocab_size, model.generation_config.eos_token_id)
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_width, 2) / head_width)
        writer.add_tensor("rope_freqs.weight", (plain / model.base_model.rotary_emb.inv_freq).numpy())
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().float()
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbours where transformers rotates the two halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType.F32
        if tensor.ndim == 2:
            in_blocks = int8 and tensor.shape[1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_0][0] == 0
            kind = gguf.GGMLQuantizationType.Q8_0 if in_blocks else gguf.GGMLQuantizationType.F16
        values = gguf.quantize(tensor.numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shapes(writer: Any, config: Any) -> int:
    """Return the width of a head."""
    head_width: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_rope_dimension_count(head_width)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    return head_width


def _add_tokenizer(writer: Any, task: Generation, size: int, named_ends: Any) -> None:
    kinds = import_gguf().TokenType
    pretrained = task.tokenizer.pretrained
    stored = json.loads(pretrained.backend_tokenizer.to_str())
    tokens = [(f"[PAD{number}]", kinds.UNUSED) for number in range(size)]
    for token, number in stored["model"]["vocab"].items():
        tokens[number] = token, kinds.NORMAL
    for added in stored["added_tokens"]:
        tokens[added["id"]] = added["content"], kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(task))
    writer.add_token_list([token for token, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([" ".join(pair) for pair in stored["model"]["merges"]])
    ends = task.ends(named_ends)
    writer.add_eos_token_id(ends[0])
    writer.add_eot_token_id(ends[-1])
    writer.add_bos_token_id(ends[-1] if pretrained.bos_token_id is None else pretrained.bos_token_id)
    writer.add_add_bos_token(bool(task.tokenizer.prefix_length))
    if pretrained.chat_template:
        writer.add_chat_template(pretrained.get_chat_template())


def _pre_tokenizer(task: Generation) -> str | None:
    stored = json.loads(task.tokenizer.pretrained.backend_tokenizer.to_str())
    whole = stored["pre_tokenizer"] or {"type": None}
    *steps, last = whole.get("pretokenizers") or [whole]
    if stored["model"]["type"] != "BPE" or last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    return _PRE_TOKENIZERS.get(tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps))
