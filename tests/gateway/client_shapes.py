"""What real clients send in an episode with tools: their fields, items and order, in our own words.

The shapes are those of Codex CLI 0.177, Claude Code 2.1, smolagents 1.26, DSPy 3.5, CrewAI 1.15 and
LangGraph 1.3. Each function takes `post(route, body)`, and returns the last reply's text.
`benchmarks/clients.py` runs the clients themselves.
"""

import json
import re
import uuid

QUESTION = "What do parcels 1 and 2 weigh?"
PARAMETERS = {
    "type": "object",
    "properties": {"parcel": {"type": "integer"}},
    "required": ["parcel"],
}
CLOSED_PARAMETERS = PARAMETERS | {"additionalProperties": False}
WEIGHT = {"name": "weight", "description": "Weighs.", "parameters": PARAMETERS}
CACHED = {"cache_control": {"type": "ephemeral"}}


def weight(parcel):
    return f"{parcel * 111} kg"


def new_id():
    return str(uuid.uuid4())


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def codex(post):
    """It has no `instructions`, gives items ids, and reads its stream's finished items."""

    def message(role, *texts):
        content = parts("input_text", *texts)
        return {"type": "message", "id": f"msg_{new_id()}", "role": role, "content": content}

    session = new_id()
    items = [
        message("developer", "You work in a terminal.\n\n"),
        message("developer", "<skills>None.</skills>", "<rights>All.</rights>"),
        message("user", "<place>\n  <folder>/sandbox</folder>\n</place>"),
        message("user", QUESTION),
    ]
    while True:
        body = {
            "model": "treadle",
            "stream": True,
            "input": items,
            "tools": [
                {"type": "function", **WEIGHT, "strict": False, "parameters": CLOSED_PARAMETERS}
            ],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": session,
            "client_metadata": {"session_id": session, "x-codex-turn-metadata": "{}"},
        }
        events = post("responses", body)
        assert events[-1]["type"] == "response.completed"
        output = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        items += output
        calls = [item for item in output if item["type"] == "function_call"]
        if not calls:
            return output[-1]["content"][0]["text"]
        for call in calls:
            result = f"Exit code 0\nOutput:\n{weight(**json.loads(call['arguments']))}\n"
            ids = {"id": f"fco_{new_id()}", "call_id": call["call_id"]}
            items.append({"type": "function_call_output", **ids, "output": result})


def blocks_in(events):
    blocks = []
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta" and "text" in event["delta"]:
            blocks[-1]["text"] += event["delta"]["text"]
        elif event["type"] == "content_block_delta":
            blocks[-1]["input"] = json.loads(event["delta"]["partial_json"])
    return blocks


def with_cache_mark(message):
    """Only the newest message has the mark, for which its text becomes a block."""
    blocks = message["content"]
    if isinstance(blocks, str):
        blocks = parts("text", blocks)
    return message | {"content": [*blocks[:-1], blocks[-1] | CACHED]}


def claude_code(post):
    """System messages follow the question and, in a sub-agent, the first result."""
    messages = [
        {
            "role": "user",
            "content": parts("text", "<reminder>\nSign commits.\n</reminder>\n", QUESTION),
        },
        {"role": "system", "content": "# Place\nThe folder is /sandbox."},
    ]
    later_notes = [{"role": "system", "content": "There is one kind of helper."}]
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | CLOSED_PARAMETERS
    system = [block | CACHED for block in parts("text", "You are an agent.", "\nBe brief.")]
    billing = parts("text", "x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=sdk-cli;")
    while True:
        body = {
            "model": "treadle",
            "messages": [*messages[:-1], with_cache_mark(messages[-1])],
            "system": billing + system,
            "tools": [{"name": "weight", "description": "Weighs.", "input_schema": schema}],
            "metadata": {"user_id": json.dumps({"device_id": "1", "session_id": "2"})},
            "max_tokens": 32000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "stream": True,
        }
        blocks = blocks_in(post("messages?beta=true", body))
        results = []
        for block in blocks:
            if block["type"] == "tool_use":
                result = {"content": weight(**block["input"]), "is_error": False}
                results.append({"tool_use_id": block["id"], "type": "tool_result"} | result)
        if not results:
            return blocks[-1]["text"]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        messages += later_notes
        later_notes = []


def completion(post, **body):
    return post("chat/completions", {"model": "treadle"} | body)["choices"][0]["message"]


def result_of(call):
    return weight(**json.loads(call["function"]["arguments"]))


def langgraph(post):
    messages = [{"content": QUESTION, "role": "user"}]
    tools = [{"type": "function", "function": WEIGHT}]
    while True:
        reply = completion(post, stream=False, messages=messages, tools=tools)
        if not reply.get("tool_calls"):
            return reply["content"]
        messages.append({key: reply[key] for key in ("content", "role", "tool_calls")})
        for call in reply["tool_calls"]:
            messages.append(
                {"content": result_of(call), "role": "tool", "tool_call_id": call["id"]}
            )


def crewai(post):
    """It sends a reply's calls back without the text that stood beside them."""
    messages = [
        {"role": "system", "content": "You are a clerk."},
        {"role": "user", "content": f"\nTask: {QUESTION}"},
    ]
    function = WEIGHT | {"strict": True, "parameters": CLOSED_PARAMETERS}
    tools = [{"type": "function", "function": function}]
    while True:
        reply = completion(post, messages=messages, tool_choice="auto", tools=tools)
        if not reply.get("tool_calls"):
            return reply["content"]
        messages.append({"role": "assistant", "content": None, "tool_calls": reply["tool_calls"]})
        for call in reply["tool_calls"]:
            ids = {"tool_call_id": call["id"], "name": "weight"}
            messages.append({"role": "tool", **ids, "content": result_of(call)})


def said(role, text):
    return {"role": role, "content": parts("text", text)}


def smolagents(post):
    """Every reply must be a call. The history has the calls as text, and results from the user."""
    messages = [said("system", "Solve it with tools."), said("user", f"Task:\n{QUESTION}")]
    answer = {
        "type": "object",
        "properties": {"answer": {"type": "string"}},
        "required": ["answer"],
    }
    final = {"name": "final_answer", "description": "Ends.", "parameters": answer}
    tools = [{"type": "function", "function": function} for function in (WEIGHT, final)]
    while True:
        options = {"stop": ["Result:", "Calls:"], "tool_choice": "required", "tools": tools}
        (call,) = completion(post, messages=messages, **options)["tool_calls"]
        if call["function"]["name"] == "final_answer":
            return json.loads(call["function"]["arguments"])["answer"]
        messages += [
            said("assistant", f"Calls:\n{[call]}"),
            said("user", f"Result:\n{result_of(call)}"),
        ]


def smolagents_code(post):
    """It stops the model at the end of its code, and puts that stop string back."""
    messages = [said("system", "Solve it with code."), said("user", f"Task:\n{QUESTION}")]
    while True:
        text = completion(post, messages=messages, stop=["Result:", "Calls:", "</code>"])["content"]
        name, value = re.search(r"<code>(\w+)\((.*)\)", text).groups()
        if name == "final_answer":
            return value
        shown = f"{text}</code>\nCalls:\n[{{'id': 'call_1'}}]"
        messages += [said("assistant", shown), said("user", f"Result:\n{weight(int(value))}")]


def dspy(post):
    """It has no `tools`, yet sends calls as items. Only its newest question lists the tools."""
    history = []
    question = f"<question>\n{QUESTION}\n</question>\n\n"
    for turn in range(4):
        asking = f"{question}<tools>\nweight, submit\n</tools>\n\n<turn>{turn}</turn>"
        items = [*history, {"role": "user", "content": parts("input_text", asking)}]
        body = {"model": "treadle", "input": items, "stream": False, "instructions": "Fill in."}
        text = post("responses", body)["output"][0]["content"][0]["text"]
        thought, name, value = re.fullmatch(r"(.*)<call>(\w+) (.*)</call>", text).groups()
        if name == "submit":
            return value
        ids = {"call_id": f"call_{turn}_0"}
        history += [
            {"role": "user", "content": parts("input_text", f"{question}<turn>{turn}</turn>")},
            {"role": "assistant", "content": parts("output_text", thought)},
            {"type": "function_call", **ids, "name": name, "arguments": f'{{"parcel":{value}}}'},
            {"type": "function_call_output", **ids, "output": weight(int(value))},
        ]
        question = ""
    raise AssertionError("the model never submitted")
