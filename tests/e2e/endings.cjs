// Starts a command in each sandbox, says so, and prints the error that each then ends with.
const { Sandbox } = require("e2b");

async function main() {
  const handles = [];
  for (const id of process.argv.slice(2)) {
    const sandbox = await Sandbox.connect(id);
    handles.push(await sandbox.commands.run("sleep 999", { background: true, timeoutMs: 0 }));
  }
  console.log("started");
  const errors = await Promise.all(handles.map((handle) => handle.wait().catch(String)));
  console.log(JSON.stringify(errors));
}

main();
