"""A tiny chat model, whose turns end on a second end token."""

import torch
import transformers

from tests.support import zoo

END_OF_TURN = 0
GENERATION_PROMPT = "{% if add_generation_prompt %}[assistant]\n{% endif %}"
TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}[tools]\n{% for tool in tools %}{{ tool | tojson }}{% endfor %}<pad>{% endif %}"
    "{% for message in messages %}[{{ message.role }}]\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    '<call>{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}</call>'
    "{% endfor %}<pad>{% endfor %}" + GENERATION_PROMPT
)
# Each is a template that a server might have by mistake, with what the report must say.
WRONG_TEMPLATES = {
    "another": (
        TEMPLATE.replace("[{{ message.role }}]", "### {{ message.role }} says:"),
        "another chat template",
    ),
    "doubled_start": ("{{ bos_token }}" + TEMPLATE, "start token is doubled"),
    "no_generation_prompt": (TEMPLATE.removesuffix(GENERATION_PROMPT), "generation prompt"),
    "lost_system": (
        TEMPLATE.replace("in messages", "in messages if message.role != 'system'"),
        "system message is lost",
    ),
}


def save(workshop, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(workshop.tiny("llama"))
    tokenizer = zoo.byte_tokenizer("<s> $A")
    tokenizer.chat_template = TEMPLATE
    head = model.lm_head.weight.data
    # It ends a turn wherever it would have written one of its commoner tokens.
    with torch.no_grad():
        ids = torch.tensor([tokenizer.encode(zoo.sample_text())[:300]])
        head[END_OF_TURN] = 1.1 * head[model(ids).logits[0].argmax(1).mode().values]
    model.config.max_position_embeddings = 768
    model.generation_config.eos_token_id = [2, END_OF_TURN]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
