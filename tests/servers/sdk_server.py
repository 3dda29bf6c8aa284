"""A server on the Python SDK 2, which supports both eras. With a port argument it serves HTTP, otherwise stdio."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Literal

import anyio
from mcp.server.mcpserver import (
    AssistantMessage,
    Audio,
    Context,
    Elicit,
    ElicitationResult,
    Extension,
    Image,
    ListRoots,
    MCPServer,
    MethodBinding,
    Resolve,
    UserMessage,
    require_client_extension,
)
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ElicitRequest, ElicitRequestURLParams, InputRequiredResult, ListRootsResult, RequestParams
from pydantic import BaseModel, Field

ALL_BYTES = bytes(range(256))
warnings.filterwarnings("ignore", "The logging capability is deprecated")  # -v would print it


class Seat(BaseModel):
    name: str = Field(description="Who travels")
    row: int = 12
    side: Literal["window", "aisle"] = "aisle"


class Payment(BaseModel):
    pay: bool


class Point(BaseModel):
    x: int
    y: int


class TaskParams(RequestParams):
    task_id: str
    input_responses: dict = {}


class Tasks(Extension):
    """The tasks extension, which the SDK lacks. A task elicits a `Seat`, then completes with its name."""

    identifier = "io.modelcontextprotocol/tasks"

    def __init__(self):
        self.tasks = {}

    def methods(self):
        handlers = {"tasks/get": self.get, "tasks/update": self.update, "tasks/cancel": self.cancel}
        return [MethodBinding(method, TaskParams, handler) for method, handler in handlers.items()]

    async def intercept_tool_call(self, params, ctx, call_next):
        if params.name != "enqueue":
            return await call_next(ctx)
        require_client_extension(ctx, self.identifier)
        key = params.arguments["key"]
        task = {"taskId": key, "status": "working", "pollIntervalMs": 20, "ttlMs": None}
        form = {"message": "Who travels?", "requestedSchema": Seat.model_json_schema()}
        input_requests = {"seat": {"method": "elicitation/create", "params": form}}
        self.tasks[key] = {**task, "status": "input_required", "inputRequests": input_requests}
        return {"resultType": "task", **task}

    async def get(self, ctx, params):
        return {**self.tasks[params.task_id], "routedBy": ctx.request and ctx.request.headers.get("mcp-name")}

    async def update(self, ctx, params):
        content = [{"type": "text", "text": f"queued {params.input_responses['seat']['content']['name']}"}]
        self.tasks[params.task_id].update(status="completed", inputRequests={}, result={"content": content})
        return {}

    async def cancel(self, ctx, params):
        self.tasks[params.task_id].update(status="cancelled", inputRequests={})
        return {}


server = MCPServer("sdk", version="7", instructions="Book before you pay.", log_level="ERROR", extensions=[Tasks()])


@server.tool()
def shift(point: Point, by: int = 1) -> Point:
    """Move a point along both axes."""
    return Point(x=point.x + by, y=point.y + by)


@server.tool()
def fail() -> str:
    raise ToolError("out of seats")


@server.tool()
def media() -> list:
    return [Image(data=ALL_BYTES, format="png"), Audio(data=ALL_BYTES[::-1], format="wav")]


@server.tool()
def route(
    ctx: Context,
    region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})],
    shard: Annotated[int, Field(json_schema_extra={"x-mcp-header": "Shard"})] = 0,
    urgent: Annotated[bool, Field(json_schema_extra={"x-mcp-header": "Urgent"})] = False,
) -> dict:
    """Show the region as it arrived, and the parameters' headers."""
    return {
        "region": region,
        **{name: value for name, value in (ctx.headers or {}).items() if name.startswith("mcp-param-")},
    }


def request_seat() -> Elicit[Seat]:
    return Elicit("Which seat?", Seat)


def request_payment(seat: Annotated[Seat, Resolve(request_seat)]) -> Elicit[Payment]:
    return Elicit(f"Pay for row {seat.row}?", Payment)


@server.tool()
def choose(seat: Annotated[ElicitationResult[Seat], Resolve(request_seat)]) -> str:
    return seat.data.model_dump_json() if seat.action == "accept" else seat.action


@server.tool()
def book(
    receipt: str, seat: Annotated[Seat, Resolve(request_seat)], payment: Annotated[Payment, Resolve(request_payment)]
) -> str:
    """Send two elicitation requests in sequence, then append a line to `receipt`."""
    with open(receipt, "a") as file:
        file.write(f"{seat.name} {seat.row} {payment.pay}\n")
    return "booked"


@server.tool()
async def sign_in(url: str, ctx: Context) -> str | InputRequiredResult:
    if ctx.protocol_version < "2026":
        return (await ctx.elicit_url("Sign in first.", url, "sign-in")).action
    if ctx.input_responses:
        return ctx.input_responses["visit"].action
    url_request = ElicitRequest(params=ElicitRequestURLParams(message="Sign in first.", url=url))
    return InputRequiredResult(input_requests={"visit": url_request})


def request_roots() -> ListRoots:
    return ListRoots()


@server.tool()
def roots(listed: Annotated[ListRootsResult, Resolve(request_roots)]) -> str:
    return " ".join(str(root.uri) for root in listed.roots)


@server.tool()
async def work(until: str, ctx: Context) -> str:
    """Log, report progress and wait for the file `until`. Create `until`.begun and, if cancelled, `until`.cancelled."""
    await ctx.log("warning", "low on ink", logger_name="press")
    await ctx.report_progress(1, 2, "printing")
    Path(until + ".begun").touch()
    try:
        while not Path(until).exists():
            await anyio.sleep(0.01)
    except anyio.get_cancelled_exc_class():
        Path(until + ".cancelled").touch()
        raise
    return "printed"


@server.tool()
def enqueue(key: str) -> str:
    raise ToolError("the tasks extension handles this tool")


@server.resource("note://motto", mime_type="text/plain")
def motto() -> str:
    return "Größe zählt nicht"


@server.resource("note://bytes", mime_type="application/octet-stream")
def every_byte() -> bytes:
    return ALL_BYTES


@server.resource("note://people/{name}")
def person(name: str) -> str:
    return f"All about {name}"


@server.prompt()
def review(code: str) -> list:
    return [UserMessage(f"Review {code}"), AssistantMessage("Gladly.")]


if sys.argv[1:]:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run()
