// Evaluates JavaScript cells as a browser's console does: `await` works at the top level, and a
// later cell may declare a name again. bridge.py describes the lines that it reads and writes.
"use strict";
const fs = require("node:fs");
const inspector = require("node:inspector/promises");
const { createRequire } = require("node:module");
const readline = require("node:readline");
const util = require("node:util");
const { Worker } = require("node:worker_threads");
const { asScript } = require("./modules.js");

const events = fs.openSync(process.argv[2], "w");
const session = new inspector.Session();
let abandon = () => {};

function emit(kind, ...fields) {
  const encoded = fields.map((field) => Buffer.from(field).toString("base64"));
  fs.writeFileSync(events, [kind, ...encoded].join(" ") + "\n");
}

for (const name of ["stdout", "stderr"]) {
  process[name].write = (chunk, ...rest) => {
    emit(name, chunk);
    rest.find((each) => typeof each === "function")?.();
    return true;
  };
}
for (const name of ["uncaughtException", "unhandledRejection"]) {
  process.on(name, (error) => console.error(error));
}

// A busy loop hears no signal, so another thread stops it when the bridge writes to this pipe.
new Worker(
  `const fs = require("node:fs"), threads = require("node:worker_threads");
  const session = new (require("node:inspector").Session)();
  session.connectToMainThread();
  fs.createReadStream(threads.workerData).on("data", () =>
    session.post("Runtime.terminateExecution", () => threads.parentPort.postMessage(null)));`,
  { eval: true, workerData: process.argv[3] },
).on("message", () => abandon());

globalThis.require = createRequire(process.cwd() + "/");

async function localValue(remote) {
  const { result: scope } = await session.post("Runtime.evaluate", { expression: "globalThis" });
  const { objectId, value, unserializableValue } = remote;
  await session.post("Runtime.callFunctionOn", {
    objectId: scope.objectId,
    functionDeclaration: "function (value) { this.__value = value; }",
    arguments: [{ objectId, value, unserializableValue }],
  });
  return [globalThis.__value];
}

async function evaluate(code) {
  const abandoned = new Promise((_, reject) => (abandon = () => reject(new Error("Interrupted"))));
  try {
    const { names } = await session.post("Runtime.globalLexicalScopeNames");
    const request = { expression: asScript(code, names), replMode: true, objectGroup: "cell" };
    const reply = await Promise.race([session.post("Runtime.evaluate", request), abandoned]);
    const [found] = await localValue(reply.exceptionDetails?.exception ?? reply.result);
    if (reply.exceptionDetails) throw found;
    const value = await Promise.race([found, abandoned]);
    if (value !== undefined) emit("result", typeof value === "string" ? `'${value}'` : util.inspect(value));
  } catch (error) {
    emit("error", String(error?.name ?? "Error"), String(error?.message ?? error), util.inspect(error));
  }
  abandon = () => {};
  await session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
}

(async () => {
  session.connect();
  emit("done");
  for await (const line of readline.createInterface({ input: process.stdin })) {
    await evaluate(Buffer.from(line, "base64").toString());
    emit("done");
  }
  process.exit();
})();
