"""Check that tool calls make a round trip through each chat template in a folder.

The template writes a reply with calls, a scripted model says it, and Treadle must read the same
calls. The next turn must go on from those tokens. Last, random tokens are held to the grammar of
`tool_choice`, and must spell a valid call. One line of JSON is printed for each template.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from templates import new_tokenizer, tokenizer_for

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import round_trips

from treadle.errors import BadRequest
from treadle.lm.templates.known_syntaxes import SYNTAXES


def format_name(tool_format):
    if not tool_format.is_native:
        return "text"
    names = [name for name, syntax in SYNTAXES.items() if syntax == tool_format.syntax]
    return names[0] if names else "JSON"


def try_template(template):
    # A tag with a name in it, such as <function=NAME>, is never one token.
    markers = [tag for tag in tokenizer_for(template).get_added_vocab() if "=" not in tag]
    renderer = round_trips.renderer_for(new_tokenizer(template, markers=markers))
    result = {"format": format_name(renderer.tool_format), "faults": {}}
    if not renderer.tool_format.is_native:
        return result
    for check in round_trips.CHECKS:
        try:
            check(renderer)
        except (AssertionError, BadRequest) as error:
            result["faults"][check.__name__] = str(error)[:300]
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds files that end in .jinja")
    parser.add_argument("--only", default="*", help="a pattern for the files' names")
    arguments = parser.parse_args()
    formats = Counter()
    faults = Counter()
    for file in sorted(arguments.folder.glob(f"{arguments.only}.jinja")):
        try:
            result = try_template(file.read_text())
        except BadRequest as error:
            result = {"format": "refused", "faults": {}, "why": str(error)}
        print(json.dumps({"template": file.stem} | result, ensure_ascii=False), flush=True)
        formats[result["format"]] += 1
        faults.update(result["faults"].keys())
    print(json.dumps({"formats": formats, "faults": faults}))


if __name__ == "__main__":
    main()
