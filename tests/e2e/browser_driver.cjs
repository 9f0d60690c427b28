// Runs browser_page.mjs in Chromium, on an origin of its own, and prints what it returns.
const http = require("node:http");
const path = require("node:path");
const esbuild = require("esbuild");
const { chromium } = require("playwright-core");

// The SDK imports Node's modules for building templates, which it does not offer in a page.
const withoutNode = {
  name: "without-node",
  setup(build) {
    build.onResolve({ filter: /^node:|^(tar|glob|undici)$/ }, () => ({ path: "-", namespace: "none" }));
    build.onLoad({ filter: /^/, namespace: "none" }, () => ({ contents: "module.exports = {}" }));
  },
};

async function main(executablePath, given) {
  const bundle = await esbuild.build({
    entryPoints: [path.join(__dirname, "browser_page.mjs")],
    bundle: true,
    write: false,
    globalName: "scenario",
    nodePaths: process.env.NODE_PATH.split(":"),
    plugins: [withoutNode],
  });
  const site = http.createServer((_, response) => response.end("A page"));
  await new Promise((resolve) => site.listen(0, "127.0.0.1", resolve));
  const args = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"];
  const browser = await chromium.launch({ executablePath, args });
  try {
    const page = await browser.newPage();
    page.on("console", (message) => console.error(message.text()));
    page.on("pageerror", (error) => console.error(error));
    await page.goto(`http://127.0.0.1:${site.address().port}/`, { timeout: 0 });
    await page.addScriptTag({ content: bundle.outputFiles[0].text });
    console.log(JSON.stringify(await page.evaluate((it) => scenario.run(it), JSON.parse(given))));
  } finally {
    await browser.close();
    site.close();
  }
}

main(...process.argv.slice(2));
