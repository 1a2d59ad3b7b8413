"""An agent on each API's own SDK. It doubles numbers with a tool, and returns what it saw.

Its row says which API it uses, and whether it streams. The clients check every reply against their
own types.
"""

import json
import re

import anthropic
import openai

SYSTEM = "Use tools."
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "double", "description": "Doubles.", "parameters": PARAMETERS}


def client_of(kind, base_url, api_key):
    return kind(base_url=base_url, api_key=api_key, max_retries=0, _strict_response_validation=True)


def double(arguments):
    return str(2 * arguments["a"])


def replies_to(text):
    """An agent without a chat API reads the calls itself."""
    calls = re.findall(r"<tool_call>(.*?)</tool_call>", text)
    return [double(json.loads(call)["arguments"]) for call in calls]


async def chat(client, row, seen):
    messages = [{"role": "system", "content": SYSTEM}, *row["prompt"]]
    tools = [{"type": "function", "function": FUNCTION}]
    while True:
        options = {"model": "any", "messages": messages, "tools": tools}
        if row["stream"]:
            options["stream_options"] = {"include_usage": True}
            async with client.chat.completions.stream(**options) as stream:
                answer = await stream.get_final_completion()
        else:
            answer = await client.chat.completions.create(**options)
        message = answer.choices[0].message
        usage = answer.usage.prompt_tokens, answer.usage.completion_tokens
        seen.append([getattr(message, "reasoning_content", ""), message.content or "", *usage])
        if not message.tool_calls:
            return
        messages.append(message.model_dump())
        for call in message.tool_calls:
            reply = double(json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": reply})


async def responses(client, row, seen, by_id=False):
    options = {"model": "any", "instructions": SYSTEM, "input": list(row["prompt"])}
    options["tools"] = [{"type": "function", **FUNCTION}]
    while True:
        if row["stream"]:
            async with client.responses.stream(**options) as stream:
                events = [event async for event in stream]
                answer = await stream.get_final_response()
            deltas = [each.delta for each in events if each.type == "response.output_text.delta"]
            assert "".join(deltas) == answer.output_text
            assert [each.sequence_number for each in events] == list(range(len(events)))
        else:
            answer = await client.responses.create(**options)
        thought = "".join(i.content[0].text for i in answer.output if i.type == "reasoning")
        usage = answer.usage.input_tokens, answer.usage.output_tokens
        seen.append([thought, answer.output_text, *usage])
        replies = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": double(json.loads(item.arguments)),
            }
            for item in answer.output
            if item.type == "function_call"
        ]
        if not replies:
            return
        if by_id:
            options |= {"previous_response_id": answer.id, "input": replies}
        else:
            options["input"] += [*answer.output, *replies]


async def responses_by_id(client, row, seen):
    await responses(client, row, seen, by_id=True)


async def messages(client, row, seen):
    history = list(row["prompt"])
    tools = [{"name": "double", "description": "Doubles.", "input_schema": PARAMETERS}]
    options = {"model": "any", "system": SYSTEM, "messages": history, "tools": tools}
    while True:
        counted = await client.messages.count_tokens(**options)
        if row["stream"]:
            async with client.messages.stream(max_tokens=999, **options) as stream:
                answer = await stream.get_final_message()
        else:
            answer = await client.messages.create(max_tokens=999, **options)
        usage = answer.usage
        assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
        thought = "".join(block.thinking for block in answer.content if block.type == "thinking")
        text = "".join(block.text for block in answer.content if block.type == "text")
        seen.append([thought, text, counted.input_tokens, usage.output_tokens])
        if answer.stop_reason != "tool_use":
            return
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": double(block.input)}
            for block in answer.content
            if block.type == "tool_use"
        ]
        history.append({"role": "assistant", "content": answer.content})
        history.append({"role": "user", "content": results})


async def completions(client, row, seen):
    """It spells out the token that ended a turn, whose text its row has."""
    options = {"model": "any", "extra_body": {"return_token_ids": True}}
    options["prompt"] = row["prompt"][0]["content"]
    while True:
        if row["stream"]:
            more = {"stream": True, "stream_options": {"include_usage": True}}
            stream = await client.completions.create(**options, **more)
            answer, last = [chunk async for chunk in stream]
        else:
            answer = last = await client.completions.create(**options)
        (choice,) = answer.choices
        seen.append(["", choice.text, last.usage.prompt_tokens, last.usage.completion_tokens])
        if not (replies := replies_to(choice.text)):
            return
        options["prompt"] += choice.text + row["words"][choice.token_ids[-1]] + " ".join(replies)


async def generate(client, row, seen):
    """Its row has the text of each id."""
    words = row["words"]
    url = str(client.base_url).removesuffix("/v1/") + "/inference/v1/generate"
    ids = [words.index(letter) for letter in row["prompt"][0]["content"]]
    while True:
        body = {"token_ids": ids, "stream": row["stream"]}
        body["stream_options"] = {"include_usage": True}
        if row["stream"]:
            options = {"stream": True, "stream_cls": openai.AsyncStream[object]}
            stream = await client.post(url, body=body, cast_to=object, **options)
            answer, last = [chunk async for chunk in stream]
        else:
            answer = last = await client.post(url, body=body, cast_to=object)
        sampled = answer["choices"][0]["token_ids"]
        text = "".join(words[token] for token in sampled[:-1])
        seen.append(["", text, last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]])
        if not (replies := replies_to(text)):
            return
        ids += sampled + [words.index(letter) for letter in " ".join(replies)]


async def on_the_agents_sdk(client, row, seen):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    @function_tool(name_override="double")
    def tool(a: int) -> str:
        """Doubles."""
        return double({"a": a})

    agent = Agent(name="doubler", instructions=SYSTEM, tools=[tool])
    provider = OpenAIProvider(openai_client=client, use_responses=row.get("use_responses", True))
    options = {"run_config": RunConfig(model_provider=provider), "max_turns": 4}
    if row["stream"]:
        result = Runner.run_streamed(agent, row["prompt"], **options)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(agent, row["prompt"], **options)
    seen.append(result.final_output)


async def on_the_tool_runner(client, row, seen):
    @anthropic.beta_async_tool(name="double")
    async def tool(a: int) -> str:
        """Doubles."""
        return double({"a": a})

    runner = client.beta.messages.tool_runner(
        model="any",
        max_tokens=999,
        system=SYSTEM,
        messages=row["prompt"],
        tools=[tool],
        stream=row["stream"],
    )
    answer = await runner.until_done()
    seen.append("".join(block.text for block in answer.content if block.type == "text"))


async def solve(row, base_url, api_key):
    is_anthropic = row["api"] in ("messages", "on_the_tool_runner")
    kind = anthropic.AsyncAnthropic if is_anthropic else openai.AsyncOpenAI
    if row.get("without_v1"):
        base_url = base_url.removesuffix("/v1")
    seen = []
    async with client_of(kind, base_url, api_key) as client:
        await globals()[row["api"]](client, row, seen)
    return {"score": 0, "seen": json.dumps(seen)} if row.get("reports") else None
