// What the JavaScript clients must be able to do.
const assert = require("node:assert/strict");
const { Sandbox, CommandExitError } = require("e2b");
const interpreter = require("@e2b/code-interpreter");

(async () => {
  const sandbox = await Sandbox.create({ envs: { A: "one" }, metadata: { client: "js" } });
  assert.equal((await sandbox.commands.run("echo $A")).stdout, "one\n");
  await sandbox.files.write("dir/file", "text");
  const again = await Sandbox.connect(sandbox.sandboxId);
  assert.equal(await again.files.read("dir/file"), "text");
  assert.deepEqual((await again.files.list("dir")).map((entry) => entry.name), ["file"]);
  const job = await again.commands.run("sleep 99", { background: true });
  assert.ok(await job.kill());
  await assert.rejects(sandbox.commands.run("exit 3"), CommandExitError);
  await sandbox.setTimeout(200_000);
  assert.deepEqual((await Sandbox.list().nextItems()).map((each) => each.metadata), [{ client: "js" }]);
  await sandbox.pause();
  assert.equal(await (await Sandbox.connect(sandbox.sandboxId)).files.read("dir/file"), "text");
  await again.kill();
  assert.equal(await sandbox.isRunning(), false);

  const notebook = await interpreter.Sandbox.create();
  await notebook.files.write("number", "41");
  assert.equal((await notebook.runCode("int(open('number').read()) + 1")).text, "42");
  await notebook.kill();
  console.log("done");
})();
