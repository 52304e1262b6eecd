"""The syntaxes of tool calls, other than a JSON object with the tool's name in it.

A model gets the first one in which its chat template writes a sample call, whatever it is called.
"""

from treadle.lm.templates.call_syntax import CallSyntax

DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"


def _deepseek(prefix: str, block: str) -> CallSyntax:
    """Return the syntax of one release of DeepSeek. They differ in the names of their tags."""
    parameter = f"{prefix}parameter"
    return CallSyntax(
        mark=f"<{prefix}",
        opening=f"<{prefix}{block}>\n",
        call=f'<{prefix}invoke name="$name">\n$arguments</{prefix}invoke>\n',
        argument=f'<{parameter} name="$key" string="false">$value</{parameter}>\n',
        text_argument=f'<{parameter} name="$key" string="true">$value</{parameter}>\n',
        closing=f"</{prefix}{block}>",
    )


SYNTAXES = {
    # Also Qwen3-Coder, Nemotron 3, LFM3 and Step 3.5.
    "Qwen3.5": CallSyntax(
        mark="<tool_call>",
        call="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        argument="<parameter=$key>\n$value\n</parameter>\n",
    ),
    "Seed-OSS": CallSyntax(
        mark="<seed:tool_call>",
        call="<seed:tool_call>\n<function=$name>\n$arguments</function>\n</seed:tool_call>",
        argument="<parameter=$key>$value</parameter>\n",
    ),
    # Also Laguna and Ling.
    "GLM-4.5": CallSyntax(
        mark="<tool_call>",
        call="<tool_call>$name\n$arguments</tool_call>",
        argument="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
    ),
    "GLM-4.7": CallSyntax(
        mark="<tool_call>",
        call="<tool_call>$name$arguments</tool_call>",
        argument="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
    ),
    "MiniMax-M2": CallSyntax(
        mark="<minimax:tool_call>",
        opening="<minimax:tool_call>\n",
        call='<invoke name="$name">\n$arguments</invoke>\n',
        argument='<parameter name="$key">$value</parameter>\n',
        closing="</minimax:tool_call>",
    ),
    "MiniCPM5": CallSyntax(
        mark="<function ",
        call='<function name="$name">$arguments</function>',
        argument='<param name="$key">$value</param>',
        text_quotes=("<![CDATA[", "]]>"),
    ),
    "Muse": CallSyntax(
        mark="<atem:function_calls>",
        call=' to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">\n'
        "$arguments</atem:invoke>\n</atem:function_calls>",
        argument='<atem:parameter name="$key">$value</atem:parameter>\n',
        between_calls="<|eom|><|start|>assistant",
    ),
    "DeepSeek-V3.2": _deepseek(DSML, "function_calls"),
    "DeepSeek-V4": _deepseek(DSML, "tool_calls"),
    "DeepSeek-V4.1": _deepseek(f"{DSML} ", "calls"),
    "Gemma 4": CallSyntax(
        mark="<|tool_call>",
        call="<|tool_call>call:$name{$arguments}<tool_call|>",
        argument="$key:$value",
        text_argument='$key:<|"|>$value<|"|>',
        between_arguments=",",
    ),
    "LFM2.5": CallSyntax(
        mark="<|tool_call_start|>",
        opening="<|tool_call_start|>[",
        call="$name($arguments)",
        argument="$key=$value",
        between_arguments=", ",
        between_calls=", ",
        closing="]<|tool_call_end|>",
    ),
    "OLMo 3": CallSyntax(
        mark="<function_calls>",
        opening="<function_calls>",
        call="$name($arguments)",
        argument="$key=$value",
        between_arguments=", ",
        closing="</function_calls>",
    ),
    # In the rest, the arguments are JSON.
    "gpt-oss": CallSyntax(
        mark="to=functions.",
        call=" to=functions.$name<|channel|>commentary json<|message|>$arguments",
        # The template names the tool before the channel, and the model may name it after.
        head_pattern=r"(<\|channel\|>\w+ )?to=functions\.(?P<name>[^\s<]+).{0,60}?<\|message\|>",
    ),
    "Mistral": CallSyntax(mark="[TOOL_CALLS]", call="[TOOL_CALLS]$name[ARGS]$arguments"),
    "Mistral Small 3.2": CallSyntax(
        mark="[TOOL_CALLS]", call="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"
    ),
    "Command": CallSyntax(
        mark="<|START_ACTION|>",
        opening="<|START_ACTION|>[",
        call='\n    {"tool_call_id": "$id", "tool_name": "$name", "parameters": $arguments}',
        between_calls=",",
        closing="\n]<|END_ACTION|>",
    ),
    "Inkling": CallSyntax(
        mark="<|content_invoke_tool_json|>",
        call='$name<|content_invoke_tool_json|>{"name":"$name","args":$arguments}<|end_message|>',
        between_calls="<|message_model|>",
    ),
}
