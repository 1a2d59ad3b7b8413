"""Agent loops with pictures, as verl's users write them."""

import json

from screens import screen
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.experimental.agent_loop.tool_parser import FunctionCall, Parsed


class Curious(ToolAgentLoop):
    """Takes most turns for a call, since random weights write none."""

    def find_calls(self, ids, schemas):
        arguments = json.dumps(
            {"n": sum(ids) % 9999, "form": ["response", "parts", "two"][ids[0] % 3]}
        )
        return Parsed("", [FunctionCall(name="look", arguments=arguments)] * bool(ids[0] % 5), 0)


class Seeing(AgentLoopBase):
    """Answers the row, and then a question about another picture."""

    async def run(self, sampling_params, how, **kwargs):
        generate = self.server_manager.generate
        messages = list(kwargs["raw_prompt"])
        images = (await self.process_multi_modal_info(messages))["images"]
        if how == "processor":
            text = self.processor.apply_chat_template(
                messages, add_generation_prompt=True, **self.data_config.apply_chat_template_kwargs
            )
            prompt = self.processor(text=[text], images=images)["input_ids"][0]
        else:
            prompt = await self.ct_build_initial_tokens(messages, images=images)
        given = {} if how == "unaware" else {"image_data": images, "video_data": None}
        turn = await generate("one", prompt, sampling_params, **given)
        merged, mask, _ = await self.ct_merge_assistant_token(prompt, turn.token_ids, [])
        messages.append({"role": "assistant", "content": "a"})
        more = [{"role": "user", "content": [{"type": "image", "image": screen(5)}]}]
        merged, mask, _ = await self.ct_merge_context_msg(
            messages, messages + more, merged.token_ids, mask
        )
        if how != "too few":
            images.append(screen(5))
        if how == "video":
            given["video_data"] = [[screen(5)]]
        turn = await generate("one", merged.token_ids, sampling_params, **given)
        merged, mask, _ = await self.ct_merge_assistant_token(
            merged.token_ids, turn.token_ids, mask
        )
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=merged.token_ids[len(prompt) :],
            response_mask=mask,
            multi_modal_data={"images": images} if given else None,
        )


class Comparing(AgentLoopBase):
    """Asks the row's question twice, and paints over the row's picture in between."""

    async def run(self, sampling_params, how, **kwargs):
        messages = kwargs["raw_prompt"]
        picture = messages[0]["content"][0]["image"]
        outputs = []
        for number in 3, 6:
            picture.paste(screen(number))
            ids = await self.ct_build_initial_tokens(messages)
            images = None if how == "no image_data" else [picture]
            turn = await self.server_manager.generate(
                "one", ids, sampling_params, image_data=images
            )
            output = AgentLoopOutput(
                prompt_ids=ids,
                response_ids=turn.token_ids,
                response_mask=[1] * len(turn.token_ids),
                multi_modal_data=None if how == "unnamed" else {"images": [picture.copy()]},
            )
            outputs.append(output)
        if how == "wrong":
            outputs[0].multi_modal_data = {"images": [screen(9)]}
        return outputs
