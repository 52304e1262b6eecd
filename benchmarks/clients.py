"""Run real agents, unchanged, as commands in the sandbox. One line of JSON is printed for each.

`play` gives each a scripted model that uses a tool twice and then answers. `train` makes one
training step of Codex CLI or Claude Code, with a tiny model that was fitted to call their shell.

    npm install --prefix cli @openai/codex @anthropic-ai/claude-code
    uv venv agents && uv pip install -p agents "smolagents[openai]" dspy langgraph langchain-openai
    uv venv crewai && uv pip install -p crewai crewai
    PATH=$PATH:$PWD/cli/node_modules/.bin python benchmarks/clients.py play \
        --python agents/bin/python --crewai-python crewai/bin/python
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from fixed_settings import GRPO

import treadle

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import runs
import scripted
from scripted import call

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENTS = Path(__file__).with_name("client_agents").absolute()
QUESTION = "What do parcels 1 and 2 weigh together?"
ANSWER = "333 kg"
LONG_CONTEXT = 131_072
# Each coding agent's command line, its shell tool, and that tool's argument.
CODING_AGENTS = {
    "codex": ("codex exec {question}", "exec_command", "cmd"),
    "claude": ("claude -p {question}", "Bash", "command"),
    "claude-bare": ("claude --bare -p {question}", "Bash", "command"),
}


def shell_call(agent, line):
    _, tool, argument = CODING_AGENTS[agent]
    return call(tool, **{argument: line})


def dspy_reply(name, **arguments):
    calls = json.dumps({"tool_calls": [{"name": name, "args": arguments}]})
    return f"<next_thought>\nGo on.\n</next_thought>\n\n<tool_calls>\n{calls}\n</tool_calls>"


def scripts(arguments):
    """Return each client's command line, and what the model says to it."""

    def line(script, python=arguments.python):
        return f"{python.absolute()} {AGENTS}/{script} {{question}}"

    weighing = [call("weight", parcel=1), call("weight", parcel=2)]
    code = ["print(weight(1))", "print(weight(2))", f"final_answer('{ANSWER}')"]
    dspy_weighing = [dspy_reply("weight", parcel=1), dspy_reply("weight", parcel=2)]
    found = {
        "smolagents": (
            line("with_smolagents.py"),
            [*weighing, call("final_answer", answer=ANSWER)],
        ),
        "smolagents-code": (
            line("with_smolagents.py --code"),
            [f"Thought: Go on.\n<code>\n{statement}\n</code>" for statement in code],
        ),
        "dspy": (line("with_dspy.py"), [*dspy_weighing, dspy_reply("submit", answer=ANSWER)]),
        "crewai": (line("with_crewai.py", arguments.crewai_python), [*weighing, ANSWER]),
        "langgraph": (line("with_langgraph.py"), [*weighing, ANSWER]),
    }
    for agent, (command, _, _) in CODING_AGENTS.items():
        calls = [shell_call(agent, f"echo $((111 * {number})) kg | tee log") for number in (1, 2)]
        found[agent] = (command, [*calls, ANSWER])
    return found


def continued_turns(calls):
    """Count the calls that go on from the very tokens of the call before them."""
    continued = 0
    for (context, tokens), (next_context, _) in itertools.pairwise(calls):
        continued += next_context[: len(context + tokens)] == context + tokens
    return continued


def play(name, arguments):
    """Play two episodes on one row, in turn. A client's cache must not answer the second."""
    command, replies = scripts(arguments)[name]
    model = scripted.sampler(replies * 2, max_tokens=1000)
    model.renderer.context = LONG_CONTEXT

    def answered(completion):
        return float(completion.strip() == ANSWER)

    settings = {"command": command, "reward": answered, "command_isolation": arguments.isolation}
    episodes = [scripted.play(model, row={"question": QUESTION}, **settings) for _ in range(2)]
    for episode in episodes:
        if episode.failure:
            return {"failure": episode.failure.detail}
    calls = [(made.context, made.tokens) for made in episodes[0].calls]
    last_prompt = model.engine.contexts[-1]
    return {
        "answered": [episode.reward for episode in episodes],
        "turns": [len(episode.calls) for episode in episodes],
        "saw_both_results": "111 kg" in last_prompt and "222 kg" in last_prompt,
        "continued_turns": continued_turns(calls),
        "first_prompt_characters": len(model.engine.contexts[0]),
    }


def save_caller(agent, folder):
    """Save a tiny model, with SmolLM2's tokenizer, that calls the shell in four replies of five.

    It is fitted on short texts. That carries over to long ones, because its first two layers see
    only a few tokens. The last layer sees the whole prompt, and keeps its random attention.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.model_max_length = LONG_CONTEXT
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        use_sliding_window=True,
        sliding_window=6,
        max_position_embeddings=LONG_CONTEXT,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(config)
    model.model.layers[-1].self_attn.requires_grad_(False)

    asking = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n")
    replies = [shell_call(agent, f"echo {word} >> log") for word in ("yes", "no") * 2] + ["Done."]
    encoded = [tokenizer.encode(f"{reply}<|im_end|>") for reply in replies]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.9), fused=True)
    for _ in range(150):
        states = []
        for reply in encoded:
            context = torch.randint(len(tokenizer), (8,)).tolist() + asking
            hidden = model.model(torch.tensor([context + reply])).last_hidden_state
            states.append(hidden[0, len(context) - 1 : -1])
        targets = torch.tensor(list(itertools.chain(*encoded)))
        torch.nn.functional.cross_entropy(model.lm_head(torch.cat(states)), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def wrote_yes(folder):
    log = folder / "log"
    return float(log.read_text().count("yes")) if log.exists() else 0.0


def train(name, arguments):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_caller(name, folder / "model")
        run = treadle.train(
            model=str(folder / "model"),
            command=CODING_AGENTS[name][0],
            reward=wrote_yes,
            data=[{"question": QUESTION}],
            steps=1,
            prompts_per_step=1,
            group_size=4,
            max_tokens=64,
            out=folder / "run",
            **GRPO,
        )
        step = run.metrics[-1]
        episodes = runs.episodes(folder / "run")
    calls = [[(made["context"], made["tokens"]) for made in each["calls"]] for each in episodes]
    apart = sum(len(context) + len(tokens) - 1 for context, tokens in itertools.chain(*calls))
    return {
        "rewards": [episode["reward"] for episode in episodes],
        "turns": [len(turns) for turns in calls],
        "continued_turns": [continued_turns(turns) for turns in calls],
        "first_prompt_tokens": len(calls[0][0][0]),
        "different_first_prompts": len({tuple(turns[0][0]) for turns in calls}),
        "tokens_with_sharing": step["packed_tokens"],
        "tokens_without": apart,
        "logprob_gap": step["logprob_gap"],
        "grad_norm": step["grad_norm"],
        "command_failed": step["log/command_failed"],
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["play", "train"])
    parser.add_argument("clients", nargs="*", help="by default, all of them")
    parser.add_argument("--python", type=Path, default=Path(sys.executable))
    parser.add_argument("--crewai-python", type=Path, default=Path(sys.executable))
    parser.add_argument("--isolation", default="bubblewrap", help="`command_isolation` in `play`")
    arguments = parser.parse_args()
    measure = play if arguments.what == "play" else train
    known = scripts(arguments) if arguments.what == "play" else CODING_AGENTS
    for name in arguments.clients or known:
        if name not in known:
            parser.error(f"{name} is none of {', '.join(known)}")
        print(json.dumps({"client": name} | measure(name, arguments)), flush=True)


if __name__ == "__main__":
    main()
