"""Stands in for `vllm serve`: its options, its Unix socket, and /v1/completions from token ids to token ids.

It generates with plain transformers from the folder that it is given, and has a child process, as vLLM does.
"""

import argparse
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer

import torch
from transformers import AutoModelForCausalLM


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._begin(200 if self.path == "/health" else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}":
            return self._begin(401)
        if (self.path, body["model"]) != ("/v1/completions", options.served_model_name):
            return self._begin(404)
        assert body["stream"] and body["return_token_ids"] and not body["temperature"]
        limit = body["max_tokens"]
        if options.generation_config != "vllm":
            limit = min(limit, model.generation_config.max_new_tokens)
        prompt = torch.tensor([body["prompt"]])
        made = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=limit,
            eos_token_id=body["stop_token_ids"],
        )
        self._begin(200)
        for tokens in made[0, prompt.shape[1] :].split(2):
            chunk = {"choices": [{"index": 0, "text": "", "token_ids": tokens.tolist()}]}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        return self.wfile.write(b"data: [DONE]\n\n")

    def _begin(self, status):
        self.wfile.write(f"HTTP/1.1 {status} Status\r\nConnection: close\r\n\r\n".encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    for name in ("folder", "--uds", "--served-model-name", "--dtype", "--generation-config"):
        parser.add_argument(name)
    options = parser.parse_args()
    subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    model = AutoModelForCausalLM.from_pretrained(options.folder, dtype=getattr(torch, options.dtype))
    ThreadingUnixStreamServer(options.uds, Handler).serve_forever()
