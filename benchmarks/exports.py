"""Score a trained classifier in each program that it can be taken to, sent only the user's text.

python benchmarks/exports.py RUN test.csv

It needs llama-server and ollama on the PATH. With --rounding it measures what each way of
rounding keeps of the run's update instead, which needs neither.
"""

import argparse
import csv
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import torch
import transformers

import treadle
from treadle.config.files import read_recipe
from treadle.domains.language.usage import usage_of
from treadle.lm.gguf.weights import Q8_BLOCK, Q8_LARGEST, quantise
from treadle.lm.model.rounding import StochasticRounding

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import gguf_servers

KL_ROWS = 70
GGUF_DTYPES = ("float16", "q8_0")


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def prompt_tokens(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def in_transformers(folder, texts):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text in texts:
        inputs = prompt_tokens(tokenizer, text)
        reply = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        yield tokenizer.decode(reply, skip_special_tokens=True)


def in_treadle_serve(run, texts):
    port = gguf_servers.free_port()
    command = [sys.executable, "-m", "treadle", "serve", str(run), "--port", str(port)]
    with gguf_servers.serving(command, port, "/v1/models") as server:
        for text in texts:
            yield server.chat(text)["message"]["content"]


def in_llama_server(folder, texts):
    (file,) = folder.glob("*.gguf")
    # conda-forge's build is fast only for batches of 32 or more, which it computes in float32.
    # That would hide the rounding of activations that comes with q8_0.
    at_once = 1 if "q8_0" in file.name else 64
    command = ["llama-server", "--model", file, "--parallel", at_once, "--ctx-size", 256 * at_once]
    with gguf_servers.llama_server(command) as server, ThreadPoolExecutor(at_once) as clients:
        for choice in clients.map(server.chat, texts):
            yield choice["message"]["content"]


def in_ollama(folder, texts):
    with (folder / "Modelfile").open("a") as modelfile:
        # Its threads wait for each other, which is very slow on a busy machine.
        modelfile.write("PARAMETER num_thread 1\n")
    with gguf_servers.ollama() as server:
        gguf_servers.create_in_ollama(server, "trained", folder)
        for text in texts:
            messages = [{"role": "user", "content": text}]
            reply = server.post("/api/chat", model="trained", messages=messages, stream=False)
            yield reply["message"]["content"]


def compare_programs(run, data, texts, answers, scratch):
    plain = treadle.export(run, scratch / "plain")
    # A run leaves out the rows that it was trained on. Its exact copy scores all, as the others do.
    for name, model in {"the run": run, "its copy": plain}.items():
        result = treadle.evaluate(model, data=data)
        print(f"treadle eval, {name}: {result['reward']:.3f} on {result['rows']} rows", flush=True)
    programs = {
        "transformers": in_transformers(plain, texts),
        "treadle serve": in_treadle_serve(run, texts),
    }
    for dtype in GGUF_DTYPES:
        folder = treadle.export(run, scratch / dtype, format="gguf", dtype=dtype, score=False)
        megabytes = sum(file.stat().st_size for file in folder.glob("*.gguf")) / 1e6
        programs[f"llama-server, {dtype} ({megabytes:.0f} MB)"] = in_llama_server(folder, texts)
        programs[f"Ollama, {dtype}"] = in_ollama(folder, texts)

    first_replies = None
    for name, program in programs.items():
        replies = [reply.strip() for reply in program]
        first_replies = first_replies or replies
        right = sum(reply == answer for reply, answer in zip(replies, answers, strict=True))
        others = sum(a != b for a, b in zip(replies, first_replies, strict=True))
        print(
            f"{name}: {right / len(texts):.3f}, {right} of {len(texts)} right, "
            f"{others} replies unlike transformers'",
            flush=True,
        )


def q8_0_to_nearest(weights):
    return torch.tensor(gguf.dequantize(quantise(weights).numpy(), gguf.GGMLQuantizationType.Q8_0))


def q8_0_stochastic(weights):
    blocks = weights.unflatten(1, (-1, Q8_BLOCK))
    scales = (blocks.abs().amax(-1, keepdim=True) / Q8_LARGEST).half().float()
    codes = (blocks / scales + torch.rand(blocks.shape)).nan_to_num().floor()
    return (codes.clamp(-Q8_LARGEST, Q8_LARGEST) * scales).flatten(1)


def answer_logprobs(model, tokenizer, texts, answers):
    """The distribution at each token of the right answers."""
    rows = []
    for text, answer in zip(texts, answers, strict=True):
        prompt = prompt_tokens(tokenizer, text)["input_ids"][0].tolist()
        reply = tokenizer.encode(answer, add_special_tokens=False)
        logits = model(torch.tensor([prompt + reply]), logits_to_keep=len(reply) + 1).logits
        rows.append(logits[0].log_softmax(-1))
    return torch.cat(rows)


@torch.no_grad()
def compare_roundings(run, texts, answers):
    torch.manual_seed(0)
    every = max(1, len(texts) // KL_ROWS)
    sample = (texts[::every], answers[::every])
    base = dict(load(read_recipe(run)["model"]).named_parameters())
    model = load(run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    matrices = {name: tensor for name, tensor in model.named_parameters() if tensor.ndim == 2}
    trained = {name: tensor.clone() for name, tensor in matrices.items()}
    exact = answer_logprobs(model, tokenizer, *sample)

    stochastic = StochasticRounding()
    roundings = {
        "float16, stochastic": lambda weights: stochastic(weights, torch.float16).float(),
        "q8_0, to nearest": q8_0_to_nearest,
        "q8_0, stochastic": q8_0_stochastic,
    }
    for label, rounding in roundings.items():
        kept = 0.0
        whole = 0.0
        for name, tensor in matrices.items():
            tensor.copy_(rounding(trained[name]))
            update = (trained[name] - base[name]).double()
            kept += float(((tensor - base[name]) * update).sum())
            whole += float(update.square().sum())
        rounded = answer_logprobs(model, tokenizer, *sample)
        divergence = float((exact.exp() * (exact - rounded)).sum(-1).mean())
        print(f"{label}: update kept {kept / whole:.1%}, KL {divergence:.2g}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path, help="a CSV file with the run's columns")
    parser.add_argument("--rounding", action="store_true")
    arguments = parser.parse_args()

    usage = usage_of(arguments.run)
    with arguments.data.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    texts = [row[usage.prompt_column] for row in rows]
    answers = [row[usage.answer_column] for row in rows]
    if arguments.rounding:
        compare_roundings(arguments.run, texts, answers)
        return
    with tempfile.TemporaryDirectory() as scratch:
        compare_programs(arguments.run, arguments.data, texts, answers, Path(scratch))


if __name__ == "__main__":
    main()
