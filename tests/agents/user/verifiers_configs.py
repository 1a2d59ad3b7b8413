"""Prints what `local_config` makes of each config on the command line. Nothing is started."""

import json
import sys
from types import ModuleType

import local_config
import verifiers.v1 as vf


class Shell(vf.Toolset[vf.ToolsetConfig]):
    pass


class RunsTests(vf.Task):
    @vf.reward
    async def passes(self, runtime) -> float:
        return 0.0


class HasTools(vf.Task):
    @classmethod
    def toolsets(cls, config):
        return [Shell(vf.ToolsetConfig())]


for name, task in ("runs_tests", RunsTests), ("has_tools", HasTools):

    class Tasks(vf.Taskset[task, vf.TasksetConfig]):
        def load(self):
            return []

    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(Tasks=Tasks, __all__=["Tasks"])

for given, allow_host_code in json.loads(sys.argv[1]):
    try:
        config = local_config.load(given, allow_host_code, "KEY").config
        print(config.agent.runtime.type, config.agent_harnesses()["agent"].id)
    except local_config.Refused as error:
        print(error)
