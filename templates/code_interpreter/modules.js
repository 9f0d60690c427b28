// Lets a cell, which runs as a script, use a module's syntax. Only those statements are rewritten.
"use strict";
const Module = require("node:module");
const path = require("node:path");
const { pathToFileURL } = require("node:url");

/** @type {import("acorn").Options} */
const SYNTAX = {
  ecmaVersion: "latest",
  allowAwaitOutsideFunction: true,
  allowImportExportEverywhere: true,
};
const NEEDS_IMPORT = ["ERR_REQUIRE_ESM", "ERR_REQUIRE_ASYNC_MODULE", "ERR_PACKAGE_PATH_NOT_EXPORTED"];

const cellFile = () => path.join(process.cwd(), "cell.js");

function importFromCell(name, options) {
  const cell = new Module(cellFile());
  // @ts-expect-error: Node documents no other way to import from a directory without a warning.
  cell._compile("exports.load = (name, options) => import(name, options)", cellFile());
  return cell.exports.load(name, options);
}

// `require` comes first, as at E2B: it needs no file extension, and finds every name in CommonJS.
async function load(name, options) {
  if (/^(file|data):/.test(name)) return importFromCell(name, options);
  try {
    const found = Module.createRequire(cellFile())(String(name));
    if (found?.__esModule || found?.[Symbol.toStringTag] === "Module") return found;
    const properties = Object.getOwnPropertyDescriptors(Object(found));
    const prototype = Object.getPrototypeOf(Object(found));
    return Object.create(prototype, { ...properties, default: { value: found, enumerable: true } });
  } catch (error) {
    if (NEEDS_IMPORT.includes(error?.code)) return importFromCell(name, options);
    throw error;
  }
}

// Not a declaration, which would clash with a later cell's `const` of that name.
function bind(name, value) {
  const property = { value, writable: true, configurable: true };
  if (!Reflect.defineProperty(globalThis, name, property)) globalThis[name] = value;
}

function meta() {
  return { url: pathToFileURL(cellFile()).href, filename: cellFile(), dirname: process.cwd() };
}

Object.defineProperty(globalThis, "__modules", { value: { load, bind, meta } });

function* nodesOf(root) {
  const pending = [root];
  while (pending.length) {
    const node = pending.pop();
    if (node.type) yield node;
    for (const child of Object.values(node)) {
      if (child && (child.type || Array.isArray(child))) pending.push(child);
    }
  }
}

const isNamed = (node) => node.type.endsWith("Declaration") && node.id;

function importing(node, declared) {
  const loaded = `(await __modules.load(${node.source.raw}))`;
  const bindings = (node.type === "ImportDeclaration" ? node.specifiers : []).map((each) => {
    const imported = JSON.stringify(each.imported?.name ?? each.imported?.value ?? "default");
    const value = each.type === "ImportNamespaceSpecifier" ? loaded : `${loaded}[${imported}]`;
    const { name } = each.local;
    return declared.includes(name) ? `const ${name} = ${value};` : `__modules.bind("${name}", ${value});`;
  });
  return bindings.join("") || `void ${loaded};`;
}

// `declared` has the names that earlier cells gave with `const`, `let` or `class`.
function asScript(code, declared) {
  if (!code.includes("import") && !code.includes("export")) return code;
  const program = require("acorn").parse(code, SYNTAX);
  const edits = [];
  const replace = (start, end, text) => {
    const lineBreaks = code.slice(start, end).split("\n").length - 1; // Errors keep their lines.
    edits.push({ start, end, text: text + "\n".repeat(lineBreaks) });
  };
  const hasSource = (node) => Boolean(node.source);
  const imports = program.body.filter(hasSource).map((node) => importing(node, declared));
  const first = program.body.find((node) => !("directive" in node));
  if (imports.length) replace(first.start, first.start, ";" + imports.join(""));
  for (const node of program.body) {
    const declaration = "declaration" in node && node.declaration;
    if (declaration && (node.type === "ExportNamedDeclaration" || isNamed(declaration))) {
      replace(node.start, declaration.start, ";");
    } else if (node.type === "ExportDefaultDeclaration") {
      const keywords = require("acorn").tokenizer(code.slice(node.start, node.end), SYNTAX);
      keywords.getToken();
      replace(node.start, node.start + keywords.getToken().end, ";__modules.default =");
      replace(node.end, node.end, ";");
    } else if (hasSource(node) || node.type === "ExportNamedDeclaration") {
      replace(node.start, node.end, ";");
    }
  }
  for (const node of nodesOf(program)) {
    if (node.type === "ImportExpression") {
      replace(node.start, node.start + "import".length, "__modules.load");
    } else if (node.type === "MetaProperty" && node.meta.name === "import") {
      replace(node.start, node.end, "__modules.meta()");
    }
  }
  let [script, position] = ["", 0];
  for (const { start, end, text } of edits.sort((a, b) => a.start - b.start || a.end - b.end)) {
    script += code.slice(position, start) + text;
    position = end;
  }
  return script + code.slice(position);
}

module.exports = { asScript };
