"""Two environments on the real openenv package, under /guess and /notes of one server."""

from pathlib import Path
from typing import Literal

from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)


class Guess(Action):
    number: int
    mood: Literal["calm", "wild"] = "calm"


class Hint(Observation):
    hint: str


class Guessing(Environment):
    """The seed is the number to guess. A miss costs 0.25, and the right guess earns 1."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()
    closed = None

    def reset(self, seed=None, closed=None):
        self.secret = seed
        self.closed = closed
        return Hint(hint="Guess.", metadata={"secret": "never shown"})

    def step(self, action):
        if action.number < 0:
            raise ValueError("no negative numbers")
        if action.number == self.secret:
            return Hint(hint="Right.", reward=1.0, done=True)
        return Hint(hint="Higher." if action.number < self.secret else "Lower.", reward=-0.25)

    def close(self):
        if self.closed:
            Path(self.closed).touch()


class Notes(MCPEnvironment):
    """Each note earns as much as there are notes, and the third ends the episode."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        self.notes = []
        server = FastMCP("notes")

        @server.tool
        def note(text: str) -> str:
            """Keep a note."""
            self.notes.append(text)
            return " and ".join(self.notes)

        super().__init__(server)

    def reset(self, **_):
        return Observation()

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if isinstance(observation, CallToolObservation) and not observation.error:
            observation.reward = len(self.notes)
            observation.done = len(self.notes) == 3
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


app = FastAPI()
app.mount("/guess", create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=2))
app.mount(
    "/notes", create_fastapi_app(Notes, CallToolAction, CallToolObservation, max_concurrent_envs=8)
)
