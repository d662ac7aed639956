// Runs one job in the onnxruntime-web of the given folder, on WebAssembly, and prints the output's shape.
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";

const [installed, graph, job] = process.argv.slice(2);
const ort = createRequire(join(installed, "package.json"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;

const inputs = {};
for (const [name, [type, shape]] of Object.entries(JSON.parse(readFileSync(join(job, "inputs.json"))))) {
  const bytes = new Uint8Array(readFileSync(join(job, name)));
  inputs[name] = new ort.Tensor(type, type === "uint8" ? bytes : new Float32Array(bytes.buffer), shape);
}
const session = await ort.InferenceSession.create(readFileSync(graph), {
  executionProviders: ["wasm"],
  externalData: [{ path: "weights.bin", data: readFileSync(join(dirname(graph), "weights.bin")) }],
});
const [output] = Object.values(await session.run(inputs));
writeFileSync(join(job, "output"), output.data);
console.log(JSON.stringify(output.dims));
