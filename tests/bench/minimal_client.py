"""A minimal stdio client: the baseline for mcpc's call without a daemon, and for its library."""

import json
import subprocess
import sys


class MinimalClient:
    def __init__(self, argv, env=None):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env)
        self.request_id = 0
        client_info = {"name": "minimal", "version": "1"}
        self.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client_info})
        self.send({"method": "notifications/initialized"})

    def send(self, message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def request(self, method, params):
        self.request_id += 1
        self.send({"id": self.request_id, "method": method, "params": params})
        while (response := json.loads(self.process.stdout.readline())).get("id") != self.request_id:
            pass
        return response["result"]

    def call_tool(self, name, arguments):
        return self.request("tools/call", {"name": name, "arguments": arguments})

    def close(self):
        self.process.kill()
        self.process.wait()


if __name__ == "__main__":
    client = MinimalClient(sys.argv[1:])
    print(client.call_tool("echo", {"message": "hi"})["content"][0]["text"])
    client.close()
