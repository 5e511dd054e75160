// Builds the files that the Python package serves. With --check, only compares them.

import { mkdir, readdir, readFile, rm, writeFile } from "node:fs/promises";
import { basename, join } from "node:path";
import { gzipSync } from "node:zlib";
import { build } from "esbuild";

const OUT = "../src/backstream/server/static";
const BUDGETS = { "backstream.js": 70_000, "client.js": 4_000 };
const target = ["chrome123", "firefox128", "safari17.5"];
const common = { bundle: true, minify: true, write: false, target, legalComments: "none" };

/** Style sheets become strings, for the shadow root. */
const inlineCss = {
  name: "inline-css",
  setup(plugin) {
    plugin.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const { outputFiles } = await build({ ...common, entryPoints: [path] });
      return { contents: outputFiles[0].text, loader: "text" };
    });
  },
};

/** The files import each other by name, so each is built once and cached once. */
const siblings = {
  name: "siblings",
  setup(plugin) {
    const names = { "../highlight.js": "./highlight.js", "./element/index.js": "./backstream.js" };
    plugin.onResolve(
      { filter: /\.js$/ },
      ({ path }) => names[path] && { path: names[path], external: true },
    );
  },
};

const { outputFiles, metafile } = await build({
  ...common,
  entryPoints: {
    backstream: "src/element/index.ts",
    client: "src/client/index.ts",
    highlight: "src/highlight.ts",
    launcher: "src/launcher.ts",
  },
  outdir: OUT,
  format: "esm",
  metafile: true,
  banner: { js: "/*! Backstream, MIT. Notices for bundled code: licenses.txt */" },
  plugins: [inlineCss, siblings],
});

const files = new Map(outputFiles.map(({ path, text }) => [basename(path), text]));
for (const name of await readdir("public"))
  files.set(name, await readFile(join("public", name), "utf8"));
files.set("licenses.txt", await notices(Object.keys(metafile.inputs)));

const faults = [];
for (const [name, budget] of Object.entries(BUDGETS)) {
  const size = gzipSync(files.get(name), { level: 9 }).length;
  console.log(`${name}: ${size} bytes gzipped`);
  if (size >= budget) faults.push(`${name} is over its budget of ${budget} bytes.`);
}
await mkdir(OUT, { recursive: true });
for (const name of new Set([...files.keys(), ...(await readdir(OUT))])) {
  const path = join(OUT, name);
  if (files.get(name) === (await readFile(path, "utf8").catch(() => null))) continue;
  if (process.argv.includes("--check")) faults.push(`${name} is out of date: run npm run build.`);
  else await (files.has(name) ? writeFile(path, files.get(name)) : rm(path));
}
for (const fault of faults) console.error(fault);
process.exitCode = faults.length ? 1 : 0;

async function notices(inputs) {
  const folders = inputs.flatMap(
    (path) => path.match(/^node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? [],
  );
  const sections = [...new Set(folders)].sort().map(async (folder) => {
    const { name, version, license } = JSON.parse(
      await readFile(join(folder, "package.json"), "utf8"),
    );
    const file = (await readdir(folder)).find((entry) => /^licen[cs]e/i.test(entry));
    const text = file ? await readFile(join(folder, file), "utf8") : `Licensed under ${license}.`;
    return `${name} ${version} (${license})\n\n${text.trim()}\n`;
  });
  return (await Promise.all(sections)).join(`\n${"-".repeat(80)}\n\n`);
}
