"""A real model for tests: SmolLM2-135M-Instruct (Hugging Face, Apache-2.0) on llama.cpp's server.

The weights are published as safetensors, so they are converted to GGUF once, into the user's cache folder.
"""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx
import numpy as np
from huggingface_hub import hf_hub_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "llama-test-key"

# The model's own template has no tools. llama.cpp works out the syntax of a call from how this one prints it.
TEMPLATE = """\
{%- if tools -%}
  {{- '<|im_start|>system\\nTools:\\n' -}}
  {%- for tool in tools -%}{{- tool | tojson -}}{{- '\\n' -}}{%- endfor -%}
  {{- '<|im_end|>\\n' -}}
{%- endif -%}
{%- for turn in messages -%}
  {{- '<|im_start|>' + ('user' if turn.role == 'tool' else turn.role) + '\\n' + (turn.content or '') -}}
  {%- for call in turn.tool_calls or [] -%}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' -}}
    {{- call.function.arguments | tojson -}}
    {{- '}\\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}
"""


@contextmanager
def llama_server(folder):
    """Its URL, once it is ready."""
    program = shutil.which("llama-server")
    assert program, "llama-server is not on PATH. Install llama.cpp, for one from conda-forge."
    weights, template, log = cached_weights(), folder / "template.jinja", folder / "llama.log"
    template.write_text(TEMPLATE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {
        "--model": weights,
        "--alias": "smol",
        "--host": "127.0.0.1",
        "--port": port,
        "--ctx-size": 2048,
        "--parallel": 1,
        "--threads": 1,
        "--api-key": KEY,
        "--chat-template-file": template,
    }
    command = [program, "--jinja", "--offline", "--no-webui", *(str(word) for pair in options.items() for word in pair)]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            while not _is_ready(url):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


def _is_ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def cached_weights():
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nbfallback", "smollm2-135m-f16.gguf")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        _convert(unfinished)
        unfinished.replace(path)
    return path


def _download_json(name):
    return json.loads(Path(hf_hub_download(REPOSITORY, name)).read_bytes())


def _convert(path):
    config = _download_json("config.json")
    writer = gguf.GGUFWriter(path, "llama")
    _describe_network(writer, config)
    _describe_tokenizer(writer, config, _download_json("tokenizer.json"))
    renamer = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in _tensors(hf_hub_download(REPOSITORY, "model.safetensors")):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor[_rotary_order(len(tensor), head_size)]
        stored = tensor if tensor.ndim == 1 else tensor.astype(np.float16)
        writer.add_tensor(f"{renamer.get_name(name.removesuffix('.weight'))}.weight", stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_network(writer, config):
    for add, field in [
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ]:
        add(config[field])


def _describe_tokenizer(writer, config, tokenizer):
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    control = {added["id"] for added in tokenizer["added_tokens"]}
    numbers = range(len(by_id))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in numbers])
    writer.add_token_types([gguf.TokenType.CONTROL if n in control else gguf.TokenType.NORMAL for n in numbers])
    writer.add_token_merges(
        [" ".join(pair) if isinstance(pair, list) else pair for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _tensors(path):
    """Each tensor of a safetensors file, as float32. A bfloat16 is the upper half of one."""
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        for name, entry in header.items():
            if name != "__metadata__":
                assert entry["dtype"] == "BF16"
                start, stop = entry["data_offsets"]
                file.seek(data_start + start)
                halves = np.frombuffer(file.read(stop - start), "<u2")
                yield name, np.left_shift(halves, 16, dtype=np.uint32).view(np.float32).reshape(entry["shape"])


def _rotary_order(rows, head_size):
    """Transformers pairs row i of a head with row i + half. llama.cpp wants each pair side by side."""
    half = head_size // 2
    return [head + row + side for head in range(0, rows, head_size) for row in range(half) for side in (0, half)]
