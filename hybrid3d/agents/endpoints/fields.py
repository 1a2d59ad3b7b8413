"""Sorts the fields that requests have beside their prompts: honoured, refused or without effect."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from hybrid3d.agents.endpoints.api import Refusal
from hybrid3d.agents.episode import NEUTRAL
from hybrid3d.agents.replies import warn_once
from hybrid3d.agents.request import Sampling

# The episode checks these, and says that the temperature and the seed are the run's.
SAMPLING = {"max_tokens", "seed", "stop", "stop_token_ids", "temperature", "top_k", "top_p"}

# These would change what is sampled, so they may be empty or have the value that does nothing.
REFUSED: dict[str, Any] = NEUTRAL | {
    # OpenAI's
    "audio": None,
    "background": False,
    "best_of": 1,
    "conversation": None,
    "echo": False,
    "function_call": "none",
    "functions": None,
    "logit_bias": None,
    "modalities": ["text"],
    "prompt": None,
    "response_format": {"type": "text"},
    "suffix": None,
    "web_search_options": None,
    # Anthropic's
    "compaction": None,
    "container": None,
    "mcp_servers": None,
    "output_format": None,
    # vLLM's
    "add_generation_prompt": True,
    "allowed_token_ids": None,
    "bad_words": None,
    "chat_template": None,
    "content_parts": None,
    "continue_final_message": False,
    "documents": None,
    "features": None,
    "guided_choice": None,
    "guided_grammar": None,
    "guided_json": None,
    "guided_regex": None,
    "ignore_eos": False,
    "logits_processors": None,
    "min_tokens": 0,
    "prompt_embeds": None,
    "repetition_detection": None,
    "structured_outputs": None,
    "thinking_token_budget": None,
    "truncate_prompt_tokens": None,
    "use_beam_search": False,
}

# These say how much a model is to reason, which the run's chat template settles.
REASONING = {"chat_template_kwargs", "reasoning", "reasoning_effort", "thinking"}

# These are about billing, caches and logs, or ask for what is done anyway.
HARMLESS = {
    "cache_control",
    "cache_salt",
    "inference_geo",
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "routed_experts_prompt_start",
    "safety_identifier",
    "service_tier",
    "skip_special_tokens",
    "speed",
    "store",
    "stream_options",
    "user",
}


class Body(BaseModel, extra="allow"):
    """The body of a request. Each API declares the fields that it translates itself."""

    model: str = ""
    stream: bool | None = None

    def sampling(self, **renamed: Any) -> Sampling:
        """Return the parameters among the other fields, and those that the API names otherwise."""
        given = {name: value for name, value in renamed.items() if value is not None}
        return sampling_in((self.model_extra or {}) | given)


def sampling_in(fields: Mapping[str, Any]) -> Sampling:
    """Return the sampling parameters among these fields, or refuse one that cannot be honoured."""
    sampling = {}
    for name, value in fields.items():
        if value in (None, "", [], {}) or name in HARMLESS:
            continue
        if name in SAMPLING:
            sampling[name] = value
        elif name in REFUSED:
            if value != REFUSED[name]:
                raise unsupported(name, value)
        elif name in REASONING:
            warn_once(
                f"{name!r} in an agent's request has no effect; the chat template and "
                "data.apply_chat_template_kwargs decide whether the model reasons"
            )
        elif value:
            note_no_effect(name)
    return sampling


def unsupported(name: str, value: Any) -> Refusal:
    message = f"hybrid3d does not support {name}={value!r:.200}"
    return Refusal(message, name, "unsupported_value")


def note_no_effect(name: str) -> None:
    warn_once(f"{name!r:.100} in an agent's request has no effect")
