"""The other libraries that the benchmarks time, each at its best. One that is not installed is left out."""

import importlib.util
import sys
from typing import Any

import numpy as np

from onnx_act.benchmarks import kernels, stock_models
from onnx_act.benchmarks.kernels import Contender, Peer
from onnx_act.benchmarks.workloads import Workload

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then runs without it
LITERT_NAMES = {"clip": "RELU6", "sigmoid": "LOGISTIC", "gelu_tanh": "GELU"}


def _torch(maker: str) -> Peer:
    def peer(work: Workload, out: np.ndarray, threads: int) -> Contender | None:
        import torch

        from onnx_act.arrays.torch_tensors import from_numpy, to_numpy
        from onnx_act.benchmarks import torch_peer

        if work.entry.quantized:
            return None
        torch.set_num_threads(threads)
        call = getattr(torch_peer, maker)(
            work, {name: from_numpy(t) for name, t in work.tensors.items()}, from_numpy(out)
        )
        return Contender(call, lambda: to_numpy(call()[0] if len(work.entry.outputs) > 1 else call()))

    return peer


def openvino_request(model: Any, threads: int) -> Any:
    import openvino

    core = openvino.Core()
    # Left to itself it computes in bfloat16 on some processors.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    return core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings).create_infer_request()


def _openvino(work: Workload, out: np.ndarray, threads: int) -> Contender | None:
    import openvino

    kind = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}.get(work.entry.dtype)
    if work.entry.backward or not kind:
        return None
    try:
        request = openvino_request(stock_models.float_model(work.entry, work.tensors, work.params), threads)
    except RuntimeError:  # it lacks the operator
        return None

    def shared(array: np.ndarray) -> Any:
        return openvino.Tensor(
            array.view(f"f{array.itemsize}"), openvino.Shape(array.shape), getattr(openvino.Type, kind)
        )

    for name in work.entry.signature.elements:
        request.set_tensor(name, shared(work.tensors[name]))
    request.set_output_tensor(shared(out))
    return Contender(lambda: request.infer(share_outputs=True), lambda: out)


def _xnnpack(work: Workload, out: np.ndarray, threads: int) -> Contender | None:
    """A one-operator LiteRT model, which runs on XNNPACK, in buffers of its own."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.interpreter import Interpreter

    entry, x = work.entry, work.tensors["x"]
    code = getattr(schema.BuiltinOperator, LITERT_NAMES.get(entry.function, entry.function.upper()), None)
    if code is None or entry.dtype not in ("float32", "float16"):
        return None

    def make(kind: str, **fields: Any) -> Any:
        made = getattr(schema, f"{kind}T")()
        vars(made).update(fields)
        return made

    arrays = [x, x, *(work.tensors[name] for name in entry.signature.broadcasts)]
    element = getattr(schema.TensorType, entry.dtype.upper())
    tensors = [make("Tensor", shape=list(a.shape), type=element, buffer=at // 2) for at, a in enumerate(arrays)]
    operator = make("Operator", inputs=[0, 2][: len(arrays) - 1], outputs=[1])
    if entry.function == "leaky_relu":
        operator.builtinOptionsType = schema.BuiltinOptions.LeakyReluOptions
        operator.builtinOptions = make("LeakyReluOptions", alpha=work.params["alpha"])
    if entry.function == "gelu_tanh":
        operator.builtinOptionsType = schema.BuiltinOptions.GeluOptions
        operator.builtinOptions = make("GeluOptions", approximate=True)
    model = make(
        "Model",
        version=3,
        operatorCodes=[make("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127))],
        subgraphs=[make("SubGraph", tensors=tensors, inputs=[0], outputs=[1], operators=[operator])],
        buffers=[make("Buffer"), *(make("Buffer", data=np.ravel(a).view(np.uint8)) for a in arrays[2:])],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    try:
        interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=threads)
        interpreter.allocate_tensors()
    except RuntimeError:  # it lacks this operator in this type
        return None
    interpreter.set_tensor(0, x)
    return Contender(interpreter.invoke, lambda: interpreter.get_tensor(1))


_ALL: dict[str, tuple[str, Peer]] = {
    kernels.STOCK: ("onnxruntime", kernels.stock),
    "PyTorch": ("torch", _torch("eager")),
    "torch.compile": ("torch", _torch("compiled")),
    "XNNPACK": ("ai_edge_litert", _xnnpack),
    "OpenVINO": ("openvino", _openvino),
}
PEERS = {name: peer for name, (module, peer) in _ALL.items() if importlib.util.find_spec(module)}
