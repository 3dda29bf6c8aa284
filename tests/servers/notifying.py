"""A stdio server of either era that notifies, stalls and exits on demand.

Usage: notifying.py ERA [FAULT], where FAULT is:
  plain         supports no subscriptions and has no tool start-notification-stream
  no-resources  acknowledges a subscription, but without its resources
  failing       returns an error from start-notification-stream

It exits at startup if the file named by NOTIFYING_BLOCK exists.
"""

import os
import sys

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from servers.rpc import METHOD_NOT_FOUND, build_text_result, describe_server
from servers.stdio import build_base_handlers, build_empty_result, send, serve

IS_MODERN = sys.argv[1] == "modern"
FAULT = "".join(sys.argv[2:])
STRING_SCHEMA, INTEGER_SCHEMA = {"type": "string"}, {"type": "integer"}
TOOLS = {
    "notify": {"method": STRING_SCHEMA, "params": {"type": "object"}},
    "pid": {},
    "stall": {},
    "die": {},
    "end-subscriptions": {},
    "status": {},
    **(
        {} if FAULT == "plain" else {"start-notification-stream": {"interval": INTEGER_SCHEMA, "count": INTEGER_SCHEMA}}
    ),
}
CAPABILITIES = {"tools": {"listChanged": True}, "resources": {"subscribe": True}, "logging": {}}
SERVER_DESCRIPTION = describe_server("notifying", **({} if FAULT == "plain" else CAPABILITIES))
subscriptions = {}  # the filter of each modern subscription, by its id
subscribed_uris = set()  # the resources that a legacy client has subscribed to


def add_subscription_id(params, subscription_id):
    return {**params, "_meta": {"io.modelcontextprotocol/subscriptionId": subscription_id}}


def notify(method, params):
    """Send the notification `method` to each matching subscription."""
    is_update, method = method == "resources/updated", f"notifications/{method}"
    if method == "notifications/message" or (not IS_MODERN and (not is_update or params["uri"] in subscribed_uris)):
        send(method=method, params=params)
        return
    for subscription_id, subscription_filter in subscriptions.items():
        if (
            params["uri"] in subscription_filter.get("resourceSubscriptions", ())
            if is_update
            else subscription_filter.get("toolsListChanged")
        ):
            send(method=method, params=add_subscription_id(params, subscription_id))


def call_tool(request):
    name, arguments = request["params"]["name"], request["params"]["arguments"]
    if name == "stall":
        send(method="notifications/progress", params={"progressToken": request["id"], "message": "stalling"})
        return None
    if name == "die":
        sys.exit("dying on request")
    if name == "notify":
        notify(arguments["method"], arguments.get("params", {}))
    if name == "end-subscriptions":
        while subscriptions:
            send(id=subscriptions.popitem()[0], result={})
    if name == "start-notification-stream":
        if FAULT == "failing":
            return {"result": {**build_text_result("no stream today"), "isError": True}}
        for number in range(1, arguments.get("count", 2) + 1):
            notify("message", {"level": "info", "data": f"tick {number} of every {arguments['interval']} ms"})
    return {"result": build_text_result(str(os.getpid()) if name == "pid" else f"did {name}")}


def list_tools(request):
    definitions = [
        {"name": name, "inputSchema": {"type": "object", "properties": properties}}
        for name, properties in TOOLS.items()
    ]
    return {"result": {"tools": definitions}}


def listen(request):
    granted_notifications = subscriptions[request["id"]] = request["params"]["notifications"]
    if FAULT == "no-resources":
        granted_notifications.pop("resourceSubscriptions", None)
    send(
        method="notifications/subscriptions/acknowledged",
        params=add_subscription_id({"notifications": granted_notifications}, request["id"]),
    )


def subscribe(request):
    if FAULT == "no-resources":
        return METHOD_NOT_FOUND
    subscribed_uris.add(request["params"]["uri"])
    return {"result": {}}


HANDLERS = {
    **build_base_handlers(sys.argv[1], SERVER_DESCRIPTION),
    "logging/setLevel": build_empty_result,
    "tools/list": list_tools,
    "tools/call": call_tool,
    "subscriptions/listen": listen,
    "resources/list": lambda request: {"result": {"resources": []}},
    "resources/subscribe": subscribe,
    "notifications/cancelled": lambda notification: subscriptions.pop(notification["params"]["requestId"], None),
}
if os.path.exists(os.environ.get("NOTIFYING_BLOCK", "")):
    sys.exit("blocked")
serve(HANDLERS)
