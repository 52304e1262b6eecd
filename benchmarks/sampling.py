"""Sampled tokens a second of the built-in engine and of its peers. Run it on an idle machine."""

import argparse
import itertools
import json
import subprocess
import time
from statistics import fmean, median

import torch
from workloads import Engine, add_workloads, chosen_workloads, run_peer


def own_steps(engine, steps):
    """Return each step's number of tokens, and its rate."""
    counts = []
    rates = []
    for step in range(steps):
        started = time.perf_counter()
        counts.append(engine.sample(step))
        rates.append(counts[-1] / (time.perf_counter() - started))
    return counts, rates


def llama_cpp_rate(arguments, settings, prompt_tokens, reply_tokens):
    """Return an upper bound on llama.cpp's rate, from its own benchmark, in the best of four modes.

    That benchmark samples nothing, and lets all replies share one prompt. So the prompt's time is
    counted once for each of a step's prompts.
    """
    replies = settings["prompts_per_step"] * settings["group_size"]
    command = [arguments.llama_batched_bench, "-m", arguments.gguf, "--output-format", "jsonl"]
    command += ["-t", torch.get_num_threads(), "-c", 32768, "-pps"]
    command += ["-npp", prompt_tokens, "-ntg", reply_tokens, "-npl", replies]
    rates = []
    for flash, cache in itertools.product(["on", "off"], ["--kv-unified", "--no-kv-unified"]):
        words = [str(word) for word in (*command, "--flash-attn", flash, cache)]
        output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        (line,) = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        seconds = settings["prompts_per_step"] * line["t_pp"] + line["t_tg"]
        rates.append(replies * reply_tokens / seconds)
    return max(rates)


def report(workload, side, rates):
    each = ", ".join(f"{rate:.0f}" for rate in rates)
    print(f"{workload:<7} {side:<9} {median(rates[1:]):5.0f} tokens a second ({each})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", help="the Python of an environment with vLLM")
    parser.add_argument("--llama-batched-bench", help="that program, built for this processor")
    parser.add_argument("--gguf", help="the model for llama.cpp, in the same dtype")
    parser.add_argument(
        "--steps", type=int, default=6, help="the median of those after the first is reported"
    )
    add_workloads(parser)
    arguments = parser.parse_args()
    workloads = chosen_workloads(arguments)

    if arguments.vllm_python:
        job = {"model": arguments.model, "dtype": arguments.dtype, "steps": arguments.steps}
        theirs = run_peer(arguments.vllm_python, "vllm_sampling.py", job | {"workloads": workloads})
        for name in workloads:
            report(name, "vLLM", theirs[name])

    for name, settings in workloads.items():
        engine = Engine(settings)
        counts, rates = own_steps(engine, arguments.steps)
        report(name, "Treadle", rates)
        if arguments.llama_batched_bench:
            prompts = range(arguments.steps * settings["prompts_per_step"])
            prompt_tokens = round(fmean(len(engine.context(row)) for row in prompts))
            replies = settings["prompts_per_step"] * settings["group_size"]
            rate = llama_cpp_rate(
                arguments, settings, prompt_tokens, round(fmean(counts) / replies)
            )
            print(f"{name:<7} llama.cpp {rate:5.0f} tokens a second at most", flush=True)


if __name__ == "__main__":
    main()
