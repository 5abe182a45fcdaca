"""Pretrained all-MiniLM-L6-v2 in float32: eager, jitted, and on ONNX Runtime.

    python benchmarks/onnx_rival.py [--rounds 21]

Each has a process of its own with torch's number of threads, and they take turns, with a pause in
which spinning threads fall asleep. Results are checked against eager's. ONNX Runtime has all its
graph optimisations on, and runs the export `Xenova/all-MiniLM-L6-v2`.
"""

import argparse
from statistics import median

import torch
from turns import Rivals

SHAPES = (1, 16), (8, 128)
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def on_onnx_runtime():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda **inputs: session.run(None, {key: one.numpy() for key, one in inputs.items()})


def steps_of(library):
    from transformers import AutoModel

    torch.set_grad_enabled(False)
    model = eager = AutoModel.from_pretrained(MODEL, add_pooling_layer=False).eval()
    if library == "emberjit":
        import emberjit

        model = emberjit.jit(eager, strict=True)
    elif library == "onnxruntime":
        model = on_onnx_runtime()
    steps = {}
    for shape in SHAPES:
        ids = torch.randint(1000, 30000, shape)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        for _ in range(4):
            found = torch.as_tensor(model(**inputs)[0])
            torch.testing.assert_close(found, eager(**inputs)[0], atol=1e-4, rtol=0)
        steps["{} x {}".format(*shape)] = [lambda _, inputs=inputs: model(**inputs)]
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    with Rivals(steps_of, ("eager", "emberjit", "onnxruntime")) as rivals:
        for name in rivals.programs:
            times = rivals.seconds(name, rounds)
            lead = median(a / b for a, b in zip(times["onnxruntime"], times["emberjit"]))
            cells = (f"{library} {1e3 * median(one):.2f} ms" for library, one in times.items())
            print(f"{name}: {', '.join(cells)}; lead over ONNX Runtime {lead:.2f}")


if __name__ == "__main__":
    main()
