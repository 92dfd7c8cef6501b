"""A llama model of random weights. It talks nonsense, and takes video memory like any other."""

import gguf
import numpy as np

WIDTH, INNER, HEADS, LAYERS = 4096, 11008, 32, 12  # 4 GiB


def write(path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *(f"▁w{n}" for n in range(253))]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(32768)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256, *[kinds.NORMAL] * 253])
    pool = (np.random.default_rng(0).standard_normal(WIDTH * INNER, np.float32) / 64).astype(np.float16)

    def matrix(rows, columns):
        return pool[: rows * columns].reshape(rows, columns)

    output = matrix(len(tokens), WIDTH).copy()
    output[:259] = 0  # so that it says whole words, and never stops by itself
    tensors = {"token_embd": matrix(len(tokens), WIDTH), "output": output * 4}
    norms = ["output_norm"]
    for layer in range(LAYERS):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        shapes = {"attn_q": (WIDTH, WIDTH), "attn_k": (1024, WIDTH), "attn_v": (1024, WIDTH)}
        shapes |= {"attn_output": (WIDTH, WIDTH), "ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH)}
        shapes |= {"ffn_down": (WIDTH, INNER)}
        tensors |= {f"blk.{layer}.{name}": matrix(*shape) for name, shape in shapes.items()}
    for name, tensor in (tensors | dict.fromkeys(norms, np.ones(WIDTH, np.float32))).items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
