"""A stdio server of either era that elicits, notifies and runs tasks as each call's arguments specify.

ask     sends `elicitations` one at a time (modern, with `single_round`: all at once) and returns the responses.
        It starts once the file `after` exists, and returns once `until` does. A legacy server cancels its
        first elicitation request once the file `cancel_after` exists
reply   responds to the nth call with the nth item of `bodies`
work    sends `notifications`, `pause` seconds apart, then waits until the file `until` exists, reporting
        progress meanwhile if `heartbeat` is set. Then it returns `outcome`
job     starts a task once `after` exists. Each poll advances it through `states`, but it stays in the first
        until `until` exists. A legacy server sends `elicitation` during tasks/result or, with `early`,
        immediately. The task's result is `outcome`
"""

import itertools
import os
import sys
import time
from _queue import SimpleQueue

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from servers import fast_json as json
from servers.rpc import build_text_result, describe_server
from servers.stdio import (
    build_base_handlers,
    build_empty_result,
    is_file_pending,
    record_start,
    send,
    serve,
    wait_for_file,
)

IS_MODERN = sys.argv[1] == "modern"
RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"
ID_COUNTER = itertools.count(1)
REPLY_COUNTER = itertools.count()
RESPONSE_QUEUES = {}
TASKS = {}


def build_json_result(value):
    return {"result": build_text_result(json.dumps(value))}


def send_elicitation(elicitation, cancel_after=""):
    """Send a legacy elicitation request. Return the queue that will receive its response."""
    request_id = f"elicitation-{next(ID_COUNTER)}"
    RESPONSE_QUEUES[request_id] = SimpleQueue()
    send(id=request_id, method="elicitation/create", params=elicitation)
    if cancel_after:
        wait_for_file(cancel_after)
        send(method="notifications/cancelled", params={"requestId": request_id})
        RESPONSE_QUEUES[request_id].put("cancelled")
    return RESPONSE_QUEUES[request_id]


def ask(params, elicitations, single_round=False, after="", until="", cancel_after=""):
    wait_for_file(after)
    if not IS_MODERN:
        responses = [
            send_elicitation(elicitation, cancel_after if index == 0 else "").get()
            for index, elicitation in enumerate(elicitations)
        ]
        wait_for_file(until)
        return build_json_result(responses)
    responses = json.loads(params.get("requestState", "[]")) + list(params.get("inputResponses", {}).values())
    if not (remaining_elicitations := elicitations[len(responses) :]):
        wait_for_file(until)
        return build_json_result(responses)
    input_requests = {
        f"q{index}": {"method": "elicitation/create", "params": elicitation}
        for index, elicitation in enumerate(remaining_elicitations if single_round else remaining_elicitations[:1])
    }
    return {
        "result": {
            "resultType": "input_required",
            "inputRequests": input_requests,
            "requestState": json.dumps(responses),
        }
    }


def reply(params, bodies):
    return bodies[min(next(REPLY_COUNTER), len(bodies) - 1)]


def work(params, notifications=(), pause=0, until="", heartbeat=False, outcome=None):
    for notification in notifications:
        time.sleep(pause)
        if "progress" in notification:
            token = params["_meta"]["progressToken"]
            send(method="notifications/progress", params={"progressToken": token, **notification})
        else:
            send(method="notifications/message", params=notification)
    while heartbeat and is_file_pending(until):
        progress = {
            "progressToken": params["_meta"]["progressToken"],
            "progress": next(ID_COUNTER),
            "message": "heartbeat",
        }
        send(method="notifications/progress", params=progress)
        time.sleep(0.05)
    wait_for_file(until)
    return outcome or build_json_result("done")


def job(params, states, outcome=None, elicitation=None, early=False, after="", until=""):
    wait_for_file(after)
    task_id = f"task-{next(ID_COUNTER)}"
    task = TASKS[task_id] = {"states": states, "outcome": outcome, "until": until}
    if elicitation:
        task["elicitation"] = {**elicitation, "_meta": {RELATED_TASK_KEY: {"taskId": task_id}}}
        task["response_queue"] = early and send_elicitation(task["elicitation"])
    initial_state = poll_task(task_id)["result"]
    return {"result": {"resultType": "task", **initial_state} if IS_MODERN else {"task": initial_state}}


def poll_task(task_id):
    if task_id not in TASKS:
        return {"error": {"code": -32602, "message": "no such task"}}
    states = TASKS[task_id]["states"]
    state = states.pop(0) if len(states) > 1 and not is_file_pending(TASKS[task_id]["until"]) else states[0]
    if "exit" in state:
        os._exit(state["exit"])
    if "poll_error" in state:
        return {"error": state["poll_error"]}
    return {"result": {"taskId": task_id, "pollIntervalMs" if IS_MODERN else "pollInterval": 20, **state}}


def get_task_result(task_id):
    task = TASKS[task_id]
    if "elicitation" in task:
        return build_json_result((task["response_queue"] or send_elicitation(task["elicitation"])).get())
    return task["outcome"]


def list_tools(request):
    task_support = {"job": "required", "work": "optional"}
    definitions = [
        {"name": name, "inputSchema": {}, "execution": {"taskSupport": task_support.get(name, "forbidden")}}
        for name in TOOLS
    ]
    return {"result": {"tools": definitions}}


def call_tool(request):
    params = request["params"]
    return TOOLS[params["name"]](params, **params["arguments"])


TOOLS = {tool.__name__: tool for tool in (ask, reply, work, job)}
EXTENSIONS = {"extensions": {"io.modelcontextprotocol/tasks": {}}} if IS_MODERN else {}
SERVER_DESCRIPTION = describe_server(
    "elicitation", logging={}, tasks={"cancel": {}, "requests": {"tools": {"call": {}}}}, **EXTENSIONS
)
HANDLERS = {
    **build_base_handlers(sys.argv[1], SERVER_DESCRIPTION),
    **dict.fromkeys(("logging/setLevel", "tasks/update", "tasks/cancel"), build_empty_result),
    "tools/list": list_tools,
    "tools/call": call_tool,
    "tasks/get": lambda request: poll_task(request["params"]["taskId"]),
    "tasks/result": lambda request: get_task_result(request["params"]["taskId"]),
    None: lambda response: RESPONSE_QUEUES[response["id"]].put(response.get("result") or response["error"]),
}
record_start()
serve(HANDLERS, ["tools/call", "tasks/result"])
