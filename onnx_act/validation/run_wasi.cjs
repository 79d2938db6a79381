// Runs a WASI program on this process's standard streams.
const { WASI } = require("node:wasi");
const wasi = new WASI({ version: "preview1", returnOnExit: true });
const compiled = new WebAssembly.Module(require("node:fs").readFileSync(process.argv[2]));
process.exitCode = wasi.start(new WebAssembly.Instance(compiled, { wasi_snapshot_preview1: wasi.wasiImport }));
