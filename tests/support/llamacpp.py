"""A real llama.cpp server on loopback, with a small model of random weights."""

import shutil
import subprocess
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

from support import fake_cluster

needs_llama = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")
CONFIG = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "vocab_size": 259}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}


def write_model(path):
    import gguf

    writer, draw = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(2048)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256))])
    writer.add_token_types([2, 3, 3, *[6] * 256])
    sizes = {"token_embd": (259, 256), "output": (259, 256), "output_norm": (256,)}
    layer = {"attn_norm": (256,), "ffn_norm": (256,), "attn_q": (256, 256), "attn_k": (128, 256)}
    layer |= {"attn_v": (128, 256), "attn_output": (256, 256), "ffn_down": (256, 512)}
    layer |= {"ffn_gate": (512, 256), "ffn_up": (512, 256)}
    sizes |= {f"blk.{n}.{name}": size for n in range(2) for name, size in layer.items()}
    for name, size in sizes.items():
        kind = np.float32 if len(size) == 1 else np.float16
        writer.add_tensor(f"{name}.weight", draw.normal(0, 0.05, size).astype(kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def server(folder):
    """Yields its URL."""
    write_model(folder / "tiny.gguf")
    host, port = (address := fake_cluster.free_address()).split(":")
    words = f"llama-server -m tiny.gguf --metrics --host {host} --port {port} -np 2 -c 2048 -t 1"
    with subprocess.Popen([*words.split(), "--log-disable"], cwd=folder) as process:
        try:
            fake_cluster.until(lambda: httpx.get(f"http://{address}/health").status_code == 200)
            yield f"http://{address}"
        finally:
            process.kill()


def complete(url, prompt, tokens):
    """The server's own timings. Its tokens are letters, so that its reply is text."""
    form = {"prompt": prompt, "n_predict": tokens, "cache_prompt": True, "temperature": 0}
    reply = httpx.post(f"{url}/completion", json=form | {"logit_bias": [[100, 100]]}, timeout=60)
    return reply.raise_for_status().json()["timings"]
