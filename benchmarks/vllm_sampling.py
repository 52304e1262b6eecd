"""Sample the workloads with vLLM and print its rates. `sampling.py` runs this in vLLM's own environment."""

import json
import sys
import time
from pathlib import Path


def main(job):
    from vllm import LLM, SamplingParams

    llm, rates = LLM(job["model"], dtype=job["dtype"], max_model_len=job.get("context", 512)), {}
    for name, settings in job["workloads"].items():
        prompts = [
            json.loads(line)["prompt"] for line in Path(settings["data"]).read_text().splitlines()
        ]
        sampling = SamplingParams(
            n=settings["group_size"],
            max_tokens=settings["max_tokens"],
            logprobs=0,
            detokenize=False,
        )
        size, rates[name] = settings["prompts_per_step"], []
        for step in range(job["steps"]):
            started = time.perf_counter()
            generate = llm.generate if isinstance(prompts[0], str) else llm.chat
            replies = generate(prompts[step * size : (step + 1) * size], sampling, use_tqdm=False)
            tokens = sum(
                len(completion.token_ids) for reply in replies for completion in reply.outputs
            )
            rates[name].append(tokens / (time.perf_counter() - started))
    print(json.dumps(rates), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
