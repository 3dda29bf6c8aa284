// Lists and calls the tools of `mcpc serve` with the TypeScript SDK's client, and prints the results as JSON.
// Usage: NODE_PATH=... node typescript_sdk.cjs COMMAND...

const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");

async function callTools(command, ...args) {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(new StdioClientTransport({ command, args }));
  const { tools } = await client.listTools();
  const results = [
    await client.callTool({ name: "show_security_rules" }),
    await client.callTool({ name: "run_command", arguments: { command: "cat note" } }),
    await client.callTool({ name: "run_command", arguments: { command: "rm note" } }),
  ];
  await client.close();
  return {
    tools: tools.map((tool) => tool.name),
    results: results.map((result) => [Boolean(result.isError), ...result.content.map((block) => block.text)]),
  };
}

callTools(...process.argv.slice(2)).then((report) => console.log(JSON.stringify(report)));
