"""pydantic-ai mends a file with tools, through a gateway that is running already.

python -m tests.long.agent http://127.0.0.1:8766/v1
"""

import sys

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

TASK = "The function in shapes.py should return the area of a rectangle, but is wrong. Fix it."
INSTRUCTIONS = "You edit code with tools. Read a file before you write it. Call one tool at a time."


def main(base_url):
    files = {"shapes.py": "def area(width, height):\n    return width + height\n"}
    model = OpenAIResponsesModel("any", provider=OpenAIProvider(base_url, api_key="unused"))
    settings = {"temperature": 0, "parallel_tool_calls": False, "openai_reasoning_effort": "none"}
    agent = Agent(model, instructions=INSTRUCTIONS, model_settings=settings)

    @agent.tool_plain
    def read_file(path: str) -> str:
        """Return the text of a file."""
        print(f"read_file({path!r})")
        return files.get(path, f"There is no such file. There is {', '.join(files)}.")

    @agent.tool_plain
    def write_file(path: str, text: str) -> str:
        """Replace the text of a file."""
        print(f"write_file({path!r}, {text!r})")
        files[path] = text
        return "Written."

    print(agent.run_sync(TASK).output)
    if "width * height" not in files["shapes.py"]:
        sys.exit("The file is still wrong.")


if __name__ == "__main__":
    main(*sys.argv[1:])
