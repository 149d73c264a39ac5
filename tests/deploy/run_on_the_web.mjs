// Usage: node run_on_the_web.mjs MODULES MODEL IMAGES N SIDE. Prints the logits of raw float32 images as JSON.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";

const [modules, model, images, count, side] = process.argv.slice(2);
const ort = createRequire(join(modules, "here.js"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(model), { executionProviders: ["wasm"] });
const pixels = new Float32Array(new Uint8Array(readFileSync(images)).buffer);
const { logits } = await session.run({ images: new ort.Tensor("float32", pixels, [+count, 3, +side, +side]) });
console.log(JSON.stringify([...logits.data]));
