"""Small chat templates, one for each style of marking up a reply. The markup is made up."""

_FRAME = """\
{% if tools %}<|im_start|>system\n{{ tools | tojson }}OFFER<|im_end|>{{ '\\n' }}{% endif %}\
{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}\
{% if m.role == 'assistant' %}TURN{% else %}{{ m.content }}{% endif %}<|im_end|>{{ '\\n' }}\
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}CUE{% endif %}"""
_PARTS = {
    "CALLS": "{% for call in m.tool_calls %}{% set f = call.function %}",
    "PAIRS": "{% for key, value in f.arguments.items() %}",
    "COMMA": "{{ ', ' if not loop.last }}",
    "END": "{% endfor %}",
    "JSON": "{{ f.arguments | tojson }}",
}


def template(turn, cue="", offer="", macros=""):
    for word, jinja in _PARTS.items():
        turn = turn.replace(word, jinja)
    turn = turn.replace("\n", "{{ '\\n' }}")  # or Jinja would drop those that follow a tag
    return macros + _FRAME.replace("TURN", turn).replace("CUE", cue).replace("OFFER", offer)


def thought(opening, closing):
    block = opening + "{{ m.reasoning_content }}" + closing
    return "{% if m.reasoning_content %}" + block + "{% endif %}"


THINK = thought("<think>\n", "\n</think>\n\n")
SWITCH = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
_OWN_NOTATION = """\
{% macro show(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}\
{{ '{' }}{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}\
{% elif v is sequence %}[{% for one in v %}{{ show(one) }}{{ ',' if not loop.last }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""

STYLES = {
    "json": template(
        THINK + '{{ m.content }}CALLS\n<tool_call>\n{"name": "{{ f.name }}", "arguments": JSON}'
        "\n</tool_call>END",
        SWITCH,
    ),
    "bare json": template(
        "{{ raise_exception('One call at a time') if m.tool_calls | length > 1 }}"
        'CALLS{"name": "{{ f.name }}", "parameters": JSON}END{{ m.content if not m.tool_calls }}'
    ),
    "list with ids": template(
        "{{ m.content }}{% if m.tool_calls %}[DO][CALLS"
        "{{ raise_exception('Nine characters') if call.id | length != 9 }}"
        '{"tool": "{{ f.name }}", "with": JSON, "id": "{{ call.id }}"}COMMAEND]{% endif %}'
    ),
    "numbered": template(
        "{{ m.content }}CALLS<go>tools.{{ f.name }}:{{ loop.index0 }}<with>JSON</go>END"
    ),
    "tagged": template(
        thought("<muse>", "</muse>") + "{{ m.content }}CALLS\n<use>\n<tool={{ f.name }}>\n"
        "PAIRS<arg={{ key }}>\n{{ value }}\n</arg>\nEND</tool>\n</use>END"
    ),
    "typed tags": template(
        "{{ m.content }}CALLS<use>{{ f.name }}PAIRS"
        "<arg key=\"{{ key }}\" raw=\"{{ 'yes' if value is string else 'no' }}\">"
        "{{ value if value is string else value | tojson }}</arg>END</use>END"
    ),
    "python": template(
        THINK + "{{ m.content }}{% if m.tool_calls %}<py>[CALLS{{ f.name }}("
        "PAIRS{{ key }}={{ ([value] | string)[1:-1] }}COMMAEND)COMMAEND]</py>{% endif %}"
    ),
    "own quotes": template(
        thought("<aside>note\n", "</aside>")
        + "CALLS<use>run:{{ f.name }}{{ show(f.arguments) }}</use>END{{ m.content }}",
        macros=_OWN_NOTATION,
    ),
    "channels": template(
        thought("<|lane|>plan<|body|>", "<|next|>")
        + "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "<|lane|>tool {{ f.name }}<|body|>JSON"
        "{% else %}<|lane|>say<|body|>{{ m.content }}{% endif %}",
        macros="Effort: {{ reasoning_effort | default('medium') }}\n",
    ),
}
OFFERS_ONLY = template("{{ m.content }}", offer=' Write <tool_call>\n{"name": ...}')
"""It lists tools, but shows no past call."""
