// A real OpenID Connect provider on loopback: node provider.cjs PORT CALLBACK ACCOUNTS.json
// The accounts' file maps each subject to its claims. Whoever names a subject is signed in as it.
const fs = require("node:fs");
const { pathToFileURL } = require("node:url");
const [port, callback, accounts] = process.argv.slice(2);

import(pathToFileURL(require.resolve("oidc-provider"))).then(({ default: Provider }) => {
  const provider = new Provider(`http://localhost:${port}`, {
    clients: [{ client_id: "hub", client_secret: "test-secret", redirect_uris: [callback] }],
    claims: { profile: ["preferred_username", "realm_access"] },
    pkce: { required: () => true },
    features: { devInteractions: { enabled: false } },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...JSON.parse(fs.readFileSync(accounts))[sub] }) }),
  });
  provider.use(async (context, next) => {
    if (!context.path.startsWith("/interaction/")) return next();
    const accountId = context.query.subject;
    if (!accountId) return (context.body = '<form><input name="subject"><button>Continue</button></form>');
    const grant = new provider.Grant({ accountId, clientId: "hub" });
    grant.addOIDCScope("openid profile");
    const result = { login: { accountId }, consent: { grantId: await grant.save() } };
    context.redirect(await provider.interactionResult(context.req, context.res, result));
  });
  provider.listen(port, "127.0.0.1");
});
