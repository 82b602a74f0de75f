"""What operators write after `vllm serve`. {MODEL} and {FOLDER} stand for what `write_files` makes."""

import shlex
import subprocess

from tests.support.checkpoints.adapters import write_adapter

ACCEPTED = [
    "{MODEL}",
    "{MODEL} --dtype auto --api-key token-abc123",
    "{MODEL} --host 0.0.0.0 --port 8080 -tp 2 --gpu-memory-utilization 0.92 --max-model-len 32K",
    "--model {MODEL} --tensor_parallel_size=2 --max_model_len=8192 --served_model_name chat",
    "--port 8001 --max-num-seqs 64 {MODEL} --trust-remote-code",
    "{MODEL} --served-model-name chat chat-v2 gpt-4o --enable-prefix-caching --enable-chunked-prefill",
    "{MODEL} --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3",
    """{MODEL} --reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'""",
    "{MODEL} --chat-template {FOLDER}/template.jinja --chat-template-content-format string",
    "{MODEL} --enable-lora --max-loras 2 --max-lora-rank 64 --lora-modules sql={FOLDER}/adapter b=acme/lora",
    """{MODEL} --enable-lora --lora-modules '{"name": "sql", "path": "acme/lora", "base_model_name": "m"}'""",
    """{MODEL} --allowed-origins '["https://a.example"]' --allow-credentials --allowed-methods '["POST"]'""",
    "{MODEL} --root-path /llm --enable-request-id-headers --disable-fastapi-docs",
    "{MODEL} --ssl-keyfile {FOLDER}/key.pem --ssl-certfile {FOLDER}/certificate.pem --port 8443",
    "{MODEL} --uvicorn-log-level warning --disable-uvicorn-access-log --disable-log-stats",
    "{MODEL} --enable-log-requests --enable-log-outputs --max-log-len 200 --log-level INFO",
    "{MODEL} --no-enable-log-requests --disable-access-log-for-endpoints /health,/metrics",
    "{MODEL} --enable-prompt-tokens-details --enable-force-include-usage --return-tokens-as-token-ids",
    "--config {FOLDER}/serve.yaml",
    "{MODEL} --config {FOLDER}/serve.yaml --port 9000",
    "{MODEL} -tp 8 -pp 2 --nnodes 2 --node-rank 0 --master-addr 10.0.0.1",
    "{MODEL} -tp 8 -pp 2 --nnodes 2 --node-rank 1 --master-addr 10.0.0.1 --headless",
    "{MODEL} --headless -dp 4 -dpl 2 -dpr 2 --data-parallel-address 10.0.0.1 --data-parallel-rpc-port 13345",
    "{MODEL} --speculative-config.method ngram --speculative-config.num_speculative_tokens=4 -O3",
    "{MODEL} -cc.cudagraph_mode=PIECEWISE --compilation-config.custom_ops+ +rms_norm --kv-cache-dtype fp8",
    "{MODEL} --limit-mm-per-prompt.video 0 --mm-encoder-tp-mode data --mm_processor_cache_type shm",
    "{MODEL} -dp 8 -ep --all2all-backend deepep_low_latency --moe-backend Deep-GEMM --api-server-count=8",
    "{MODEL} --async-scheduling --no-enable-prefix-caching --attention-backend flashinfer",
    "{MODEL} --tensor-parallel 2 --gpu-memory 0.8 --served-model chat --max-num-batched-tokens 8k",
    """{MODEL} --hf-overrides '{"max_position_embeddings": 65536}' --max-model-len auto --max-logprobs -1""",
    """{MODEL} --override-generation-config '{"top_p": 1}' --structured-outputs-config.backend auto""",
]
REFUSED = {
    "--uds /run/vllm.sock": "use --host and --port",
    "--grpc": "HTTP only",
    "--tool-server demo": "let the client run them",
    "--kv-events-config.enable_kv_cache_events true": "drop it",
    "--runner pooling": "`vllm serve`",
    "--swap-space 16": "--kv-offloading-size",
    "--guided-decoding-backend outlines": "--structured-outputs-config.backend",
    "--max-modle-len 8192": "did you mean --max-model-len?",
    "--max-num 8": "write it out",
    "-xyz 1": "drop it",
    "--dtype bf16": "bfloat16",
    "--max-num-seqs many": "whole number",
    "--max-num-batched-tokens 1.5K": "a size such as",
    "--gpu-memory-utilization 90": "above 0 and at most 1",
    "--attention-backend flash_infer": "FLASHINFER",
    "--seed": "needs a value",
    "--enforce-eager true": "--no-enforce-eager",
    "--default-chat-template-kwargs {enable_thinking:false}": "for the shell",
    "--compilation-config.cudagraph_mod FULL": "did you mean 'cudagraph_mode'?",
    "--enable-log-outputs": "add --enable-log-requests",
    "--lora-modules sql={FOLDER}/adapter": "add --enable-lora",
    "--enable-lora --lora-modules {FOLDER}/adapter": "NAME=PATH",
    "--enable-lora --lora-modules a=x/y a=x/z": "its own name",
}
"""The flags after the model, and a part of the fix. The last flag is at fault."""

CONFIG = """\
model: MODEL
host: 0.0.0.0
port: 6379
served-model-name: [chat, chat-v2]
tensor_parallel_size: 2
enable-prefix-caching: false
trust-remote-code: true
quantization: null
compilation-config:
  cudagraph_mode: FULL_DECODE_ONLY
allowed-origins:
  - https://a.example
speculate: off
"""


async def stamp(request, call_next):
    """For `--middleware`."""
    response = await call_next(request)
    response.headers["x-stamp"] = "1"
    return response


def words_of(line, files):
    return [word.format_map(files) if "{M" in word or "{F" in word else word for word in shlex.split(line)]


def write_files(folder, model):
    (folder / "serve.yaml").write_text(CONFIG.replace("MODEL", str(model)))
    (folder / "template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    write_adapter(folder / "adapter")
    write_certificate(folder)
    return {"MODEL": str(model), "FOLDER": str(folder)}


def write_certificate(folder):
    """It signs itself, so it can also stand for a client's, and for their authority."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "key.pem"]
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", *key, *subject, "-out", "certificate.pem"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
