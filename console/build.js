// Bundles the console into the directory that the one argument names.
import fs from "node:fs";
import path from "node:path";
import esbuild from "esbuild";

const outdir = process.argv[2];
fs.rmSync(outdir, { recursive: true, force: true });
const { metafile } = await esbuild.build({
  entryPoints: ["src/main.tsx", "src/icon.svg"],
  outdir,
  entryNames: "[name]-[hash]",
  loader: { ".svg": "copy", ".woff2": "file" },
  bundle: true,
  splitting: true,
  format: "esm",
  target: "es2022",
  minify: true,
  metafile: true,
});

const outputs = Object.keys(metafile.outputs).map((each) => path.basename(each));
const page = fs
  .readFileSync("src/index.html", "utf8")
  .replace(/\{(\w+)(\.\w+)\}/g, (_, stem, end) =>
    outputs.find((each) => each.startsWith(`${stem}-`) && each.endsWith(end)),
  );
fs.writeFileSync(path.join(outdir, "index.html"), page);

// The libraries' licences ask to be passed on with their code.
const folders = Object.keys(metafile.inputs).map(
  (each) => each.match(/^node_modules\/(@[^/]+\/)?[^/]+/)?.[0],
);
const notices = [...new Set(folders)].filter(Boolean).flatMap((folder) =>
  fs
    .readdirSync(folder)
    .filter((name) => /^licen[cs]e/i.test(name))
    .map((name) => `${folder}\n\n${fs.readFileSync(path.join(folder, name), "utf8")}`),
);
fs.writeFileSync(path.join(outdir, "LICENSES.txt"), notices.join("\n\n"));
