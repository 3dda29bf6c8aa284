// The real oidc-provider, with its own pages for signing in. Usage: node oauth_oidc.mjs PORT NODE_MODULES
// CLIENT_KEY is the PEM key with which the client "signed" signs its assertions.
import { createPublicKey } from "node:crypto";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [port, modules] = process.argv.slice(2);
const { Provider } = await import(pathToFileURL(createRequire(`${modules}/`).resolve("oidc-provider")));
const secret = "a secret: with+odd%characters";
const buildClient = (id, more) => ({
  client_id: id,
  client_secret: secret,
  application_type: "native",
  grant_types: ["authorization_code", "refresh_token"],
  redirect_uris: ["http://127.0.0.1/back"],
  ...more,
});

new Provider(`http://127.0.0.1:${port}`, {
  scopes: ["openid", "offline_access", "read", "write"],
  clients: [
    buildClient("basic"),
    buildClient("post", { token_endpoint_auth_method: "client_secret_post" }),
    buildClient("online", { scope: "read" }),
    buildClient("machine", { grant_types: ["client_credentials"], response_types: [], redirect_uris: [] }),
    buildClient("signed", {
      client_secret: undefined,
      grant_types: ["authorization_code", "refresh_token", "client_credentials"],
      token_endpoint_auth_method: "private_key_jwt",
      jwks: { keys: [createPublicKey(process.env.CLIENT_KEY).export({ format: "jwk" })] },
    }),
  ],
  features: {
    clientCredentials: { enabled: true },
    deviceFlow: { enabled: true },
    introspection: { enabled: true, allowedPolicy: () => true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: { enabled: true, getResourceServerInfo: () => ({ scope: "read write" }) },
  },
}).listen(Number(port), "127.0.0.1");
