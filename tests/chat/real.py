"""The chat templates that models ship, from TRL's wheel, with small tokenizers for them."""

import re
import sys
from functools import cache
from pathlib import Path

import tokenizers
import transformers

from hybrid3d.chat.format import ChatFormat
from hybrid3d.config.schema import Data
from hybrid3d.data.conversations import load_conversations
from tests import ROOT, tiny

PACKAGES = Path(sys.prefix, "test-packages")  # scripts/test.sh installs them
FOLDER = next(
    (path for root in [PACKAGES, *sys.path] if (path := Path(root, "trl/chat_templates")).is_dir()),
    None,
)
assert FOLDER, "the chat templates are missing; run the tests with scripts/test.sh"

# The wheel has none for Kimi K2. test_formats.py compares this one with the renderers package.
KIMI = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>"
    "{{ tools | tojson(separators=(',', ':'), sort_keys=true) }}<|im_end|>{% endif %}"
    "{% for m in messages %}"
    "{{ {'user': '<|im_user|>', 'assistant': '<|im_assistant|>'}.get(m.role, '<|im_system|>') }}"
    "{{ m.name or m.role }}<|im_middle|>"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id + '\n' }}{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}"
    "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
    "{{ call.function.arguments | tojson }}<|tool_call_end|>"
    "{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
TEMPLATES = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
TEMPLATES["kimi_k2"] = KIMI
FAMILIES = (
    "deepseek_r1|deepseekv3|gemma3|glm|gptoss|kimi|llama3|mistral|olmo3|qwen|smollm[23]|tinyllama"
)
OURS = [name for name in TEMPLATES if re.match(FAMILIES, name)]

SPECIAL = re.compile(
    r"<\|[^\s'\"<>]+?\|?>|<\w+\|>|<｜[^\s'\"<>]+?｜>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|<\w+_of_\w+>"
)
ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>")


@cache
def _trained(sentencepiece):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if sentencepiece:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(9, 127)), *"é你🙂"]
    else:
        backend.pre_tokenizer = transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, show_progress=False
    )
    prose = [re.sub(r"\{[{%#].*?[}%#]\}", "", text) for text in TEMPLATES.values()]
    backend.train_from_iterator([*prose, (ROOT / "LICENSE").read_text(), "\n\n" * 999], trainer)
    return backend.to_str()


def tokenizer_for(name, sentencepiece=False, eos="<eos>"):
    """It has a token for each of the template's markers. By default its EOS is a base model's."""
    template = TEMPLATES[name]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_trained(sentencepiece)),
        bos_token="<bos>",
        eos_token=eos,
    )
    for pattern, special in (SPECIAL, True), (ADDED, False):
        markers = sorted(set(pattern.findall(template)))
        added = [tokenizers.AddedToken(m, special=special, normalized=False) for m in markers]
        tokenizer.add_tokens(added, special_tokens=special)
    tokenizer.chat_template = template
    return tokenizer


@cache
def chat_for(name, sentencepiece=False):
    return ChatFormat(tokenizer_for(name, sentencepiece))


def load(chat, folder, *rows, **settings):
    """The rows as `hybrid3d sft` reads them."""
    path = tiny.write_rows(folder / "rows.jsonl", rows)
    return load_conversations([str(path)], -1, Data(max_length=10**5, **settings), chat, 10**6)


def trained_runs(row):
    """The ids before each run of trained tokens, and those of the run."""
    runs = []
    for ids, mask in row.labelled:
        edges = [i for i in range(1, len(ids) + 1) if mask[i - 1] != (i < len(ids) and mask[i])]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            runs.append((ids[:start].tolist(), ids[start:end].tolist()))
    return runs


def trained_texts(chat, folder, row, **settings):
    (loaded,) = load(chat, folder, row, **settings)
    return [chat.tokenizer.decode(turn) for _, turn in trained_runs(loaded)]


def call(name, arguments, call_id=None):
    made = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return made | ({"id": call_id} if call_id else {})


def tool(name, **properties):
    described = {key: schema | {"description": "A value."} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}
