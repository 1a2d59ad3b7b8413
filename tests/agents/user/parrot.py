"""A verifiers taskset in which the model must repeat a word."""

import verifiers.v1 as vf


class ParrotData(vf.TaskData):
    word: str


class ParrotTask(vf.Task[ParrotData]):
    @vf.reward(weight=2.0)
    async def repeats(self, trace: vf.Trace) -> float:
        if trace.last_reply == "raise":
            raise ValueError("no luck")
        return float(trace.last_reply == self.data.word)

    @vf.metric
    async def letters(self, trace: vf.Trace) -> float:
        return float(len(trace.last_reply))


class Parrot(vf.Taskset[ParrotTask, vf.TasksetConfig]):
    def load(self):
        for number in range(20):
            data = ParrotData(prompt=f"Say w{number}.", word=f"w{number}")
            yield ParrotTask(data, self.config.task)


__all__ = ["Parrot"]
