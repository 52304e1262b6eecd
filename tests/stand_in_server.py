"""Takes vLLM's or SGLang's command line and routes, over stock transformers. It tests Treadle's side of them only.

It has their traps: a repetition penalty unless one is sent, vLLM's log-probabilities from before the temperature, and
a prefix cache that outlives the weights. A file `die`, `hang` or `refuse` in its folder makes it do so.
"""

import copy
import itertools
import json
import os
import socketserver
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

FLAGS = dict(
    (*argument[2:].split("=", 1), True)[:2] for argument in sys.argv if argument.startswith("--")
)
IS_VLLM = "uds" in FLAGS
# SGLang has to be given a key, in a file, and then asks for it on every route but /health.
KEY = (
    None
    if IS_VLLM
    else Path(sys.argv[sys.argv.index("--config") + 1]).read_text().removeprefix("api-key:").strip()
)
if "wrong" in FLAGS:
    sys.exit("serve: error: unrecognized arguments: --wrong")
# This is the process that Treadle has started, and has to end. See tests/warm.py.
PID = int(os.environ["LAUNCHED_PID"])
Path("launched").write_text(
    json.dumps({"pid": PID, "flags": FLAGS, "mark": os.environ.get("MARK")})
)

import torch  # noqa: E402
import transformers  # noqa: E402

MODELS = {
    "policy": transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2 if IS_VLLM else 3])
}
BY_SALT, LOCK = {}, threading.Lock()


def decode(model, context, most, seed, options):
    generator, tokens = torch.Generator().manual_seed(seed), []
    while len(tokens) < most and not set(tokens[-1:]) & set(options["stop_token_ids"]):
        with LOCK, torch.no_grad():
            raw = model(torch.tensor([context + tokens])).logits[0, -1]
        logits = raw / (options["temperature"] or 1)
        logits[context + tokens] /= options.get("repetition_penalty", 1.3)
        greedy = options["temperature"] == 0
        tokens.append(
            int(
                logits.argmax()
                if greedy
                else torch.multinomial(logits.softmax(0), 1, generator=generator)
            )
        )
        is_raw = IS_VLLM and FLAGS.get("logprobs-mode") != "processed_logprobs"
        yield tokens[-1], (raw if is_raw else logits).log_softmax(0).tolist()


def likeliest(logprobs, count):
    return sorted(range(len(logprobs)), key=logprobs.__getitem__, reverse=True)[:count]


def in_batches(sampled, options):
    """The first token comes alone, and the others `stream_interval` at a time."""
    size = 1
    while True:
        batch = list(itertools.islice(sampled, size))
        if not batch:
            return
        yield batch
        size = options.get("stream_interval", 1)


def vllm_events(model, body):
    assert body["logprobs"] <= int(FLAGS.get("max-logprobs", 20))
    sampled = decode(model, body["prompt"], body["max_tokens"], body["seed"], body)
    for batch in in_batches(sampled, body):
        tops = []
        for token, logprobs in batch:
            shown = [token, *likeliest(logprobs, body["logprobs"])]
            tops.append({f"token_id:{other}": logprobs[other] for other in shown})
        own = [logprobs[token] for token, logprobs in batch]
        choice = {"text": "\u2028", "token_ids": [token for token, _ in batch]}
        yield {"choices": [choice | {"logprobs": {"token_logprobs": own, "top_logprobs": tops}}]}


def sglang_events(model, body):
    own, pairs = body["sampling_params"], []
    sampled = decode(model, body["input_ids"], own["max_new_tokens"], own["sampling_seed"], own)
    for batch in in_batches(sampled, own):
        if "incremental-streaming-output" in FLAGS:
            pairs = []
        tops = []
        for token, logprobs in batch:
            pairs.append([logprobs[token], token, None])
            shown = likeliest(logprobs, body["top_logprobs_num"])
            tops.append([[logprobs[other], other, None] for other in shown])
        yield {"meta_info": {"output_token_logprobs": pairs, "output_top_logprobs": tops}}


def events(body):
    name = body["model"] if IS_VLLM else body["lora_path"] or "policy"
    model = BY_SALT.setdefault((name, body.get("cache_salt")), MODELS[name])
    return vllm_events(model, body) if IS_VLLM else sglang_events(model, body)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self, status=200):
        self.send_response(status)
        self.end_headers()

    def do_POST(self):
        body, route = (
            json.loads(self.rfile.read(int(self.headers["content-length"]))),
            self.path.removeprefix("/v1"),
        )
        if KEY and self.headers["authorization"] != f"Bearer {KEY}":
            return self.do_GET(401)
        if route in ("/sleep?level=1", "/release_memory_occupation"):
            assert "enable-sleep-mode" in FLAGS or "enable-memory-saver" in FLAGS
            Path("asleep").touch()
        elif route in ("/wake_up", "/resume_memory_occupation"):
            Path("asleep").unlink()
        elif Path("asleep").exists():
            return self.do_GET(400)
        if route in ("/completions", "/generate"):
            return self.do_GET(400) if Path("refuse").exists() else self.stream(body)
        with LOCK:
            if route in ("/collective_rpc", "/update_weights_from_disk"):
                folder = body["kwargs"]["weights_path"] if IS_VLLM else body["model_path"]
                Path("weights came from").write_text(folder)
                old, MODELS["policy"] = (
                    MODELS["policy"],
                    transformers.AutoModelForCausalLM.from_pretrained(folder),
                )
                if IS_VLLM and (
                    "hf-overrides" not in FLAGS or MODELS["policy"].config.tie_word_embeddings
                ):
                    MODELS[
                        "policy"
                    ].lm_head = old.lm_head  # as on a CPU, where a tied head is not packed anew
            elif route == "/load_lora_adapter":
                import peft

                assert "enable-lora" in FLAGS
                assert len(MODELS) < 3
                base = copy.deepcopy(MODELS["policy"])
                MODELS[body["lora_name"]] = peft.PeftModel.from_pretrained(base, body["lora_path"])
            elif route == "/unload_lora_adapter":
                del MODELS[body["lora_name"]]
        return self.do_GET()

    def stream(self, body):
        self.do_GET()
        for event in events(body):
            if Path("die").exists():
                Path("die").unlink(missing_ok=True)
                os._exit(9)
            while Path("hang").exists():
                time.sleep(0.05)
            self.wfile.write(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")


kind = socketserver.ThreadingUnixStreamServer if IS_VLLM else socketserver.ThreadingTCPServer
kind.request_queue_size, kind.handle_error = 128, lambda *_: None  # clients hang up
kind(FLAGS["uds"] if IS_VLLM else (FLAGS["host"], int(FLAGS["port"])), Handler).serve_forever()
