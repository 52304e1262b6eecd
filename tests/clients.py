"""One agent, written three times with the official SDKs. Each gives its calls' arguments and its last text."""

import json

PARAMETERS = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
ASKING = {"role": "user", "content": "Add."}


def chat_completions(base_url, key, stream, choices=("auto",) * 3):
    import openai

    client, seen = openai.OpenAI(base_url=base_url, api_key=key).chat.completions, []
    history = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, ASKING]
    for choice in choices:
        request = {"model": "any", "messages": history, "tool_choice": choice}
        request["tools"] = [
            {"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}
        ]
        if stream:
            with client.stream(**request, stream_options={"include_usage": True}) as events:
                completion = events.get_final_completion()
        else:
            completion = client.create(**request)
        assert completion.usage.completion_tokens
        history.append(message := completion.choices[0].message)
        for call in message.tool_calls or ():
            seen.append(json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": "two"})
    return seen, message.content


def responses(base_url, key, stream, choices=("auto",) * 3):
    import openai

    client, history, seen = openai.OpenAI(base_url=base_url, api_key=key).responses, [ASKING], []
    for choice in choices:
        request = {
            "model": "any",
            "instructions": "Be brief.",
            "input": history,
            "tool_choice": choice,
        }
        request["tools"] = [{"type": "function", "name": "add", "parameters": PARAMETERS}]
        if stream:
            with client.stream(**request) as events:
                response = events.get_final_response()
        else:
            openai.types.responses.Response.model_validate(
                (response := client.create(**request)).to_dict()
            )
        history += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            seen.append(json.loads(call.arguments))
            history.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": "two"}
            )
    return seen, response.output_text


def messages(base_url, key, stream, choices=("auto",) * 3):
    import anthropic

    client = anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key=key).messages
    history, seen = [ASKING], []
    for choice in choices:
        request = {"model": "any", "system": "Be brief.", "messages": history, "max_tokens": 500}
        request["tools"] = [{"name": "add", "input_schema": PARAMETERS}]
        request["tool_choice"] = {"type": "any" if choice == "required" else choice}
        if stream:
            with client.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = client.create(**request)
        calls = [block for block in message.content if block.type == "tool_use"]
        seen += [call.input for call in calls]
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": "two"} for call in calls
        ]
        history += [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": results},
        ]
    return seen, "".join(block.text for block in message.content if block.type == "text")
