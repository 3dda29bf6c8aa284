// Prints an ES256 client assertion (RFC 7523) for oauth.clientAssertion. CLIENT_KEY is the private key in PEM format.
import { randomUUID, sign } from "node:crypto";

const { CLIENT_KEY, MCPC_OAUTH_CLIENT_ID: clientId, MCPC_OAUTH_ISSUER: issuer } = process.env;
const encodeJson = (value) => Buffer.from(JSON.stringify(value)).toString("base64url");
const now = Math.floor(Date.now() / 1000);
const claims = { iss: clientId, sub: clientId, aud: issuer, jti: randomUUID(), iat: now, exp: now + 300 };
const signingInput = `${encodeJson({ alg: "ES256", typ: "JWT" })}.${encodeJson(claims)}`;
const signature = sign("sha256", Buffer.from(signingInput), { key: CLIENT_KEY, dsaEncoding: "ieee-p1363" });
console.log(`${signingInput}.${signature.toString("base64url")}`);
