// What a web application does with the server. test_browser.py judges what this returns.
import { Sandbox } from "e2b";

async function attempt(url, options) {
  try {
    return (await fetch(url, options)).status;
  } catch {
    return "blocked";
  }
}

export async function run({ domain, apiKey, operatorKey, metricsKey, downloadUrl, uploadUrl }) {
  const options = { domain, apiKey, requestTimeoutMs: 300_000 };
  const api = `https://api.${domain}`;
  const seen = {};

  seen.download = await (await fetch(downloadUrl)).text();
  const part = await fetch(downloadUrl, { headers: { Range: "bytes=1-2" } });
  seen.part = [await part.text(), part.headers.get("Content-Range")];
  const form = new FormData();
  form.append("file", new Blob(["from a page"]), "any");
  seen.upload = await attempt(uploadUrl, { method: "POST", body: form });
  seen.badSignature = await attempt(downloadUrl.replace("signature=", "signature=x"));
  seen.badKey = await attempt(`${api}/v2/sandboxes`, { headers: { "X-API-Key": "wrong" } });
  seen.operator = [
    await attempt(`${api}/operator/teams`, { headers: { "X-API-Key": operatorKey } }),
    await attempt(`${api}/operator/teams`),
    await attempt(`${api}/metrics`, { headers: { Authorization: `Bearer ${metricsKey}` } }),
    await attempt(`${api}/metrics`),
  ];

  const sandbox = await Sandbox.create(options);
  await sandbox.files.write("note", "written");
  seen.command = (await sandbox.commands.run("cat note")).stdout;
  seen.files = (await sandbox.files.list(".")).some((entry) => entry.name === "note");
  const oneOrigin = await Sandbox.connect(sandbox.sandboxId, { ...options, sandboxUrl: api });
  seen.oneOrigin = [
    await oneOrigin.files.read("note"),
    (await oneOrigin.commands.run("echo routed")).stdout,
  ];
  seen.pages = [];
  for (const pages = Sandbox.list({ ...options, limit: 1 }); pages.hasNext; ) {
    seen.pages.push((await pages.nextItems()).length);
  }

  const handle = await sandbox.commands.run("sleep 999", { background: true });
  const ending = handle.wait().catch(String);
  await sandbox.kill();
  seen.ending = await ending;
  seen.running = [await sandbox.isRunning(), await oneOrigin.isRunning()];
  return seen;
}
