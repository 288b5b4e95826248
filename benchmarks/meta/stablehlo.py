"""Runs the steps that `benchmarks.gpu` lowered, with JAX and no TensorFlow.

On a GPU it times them beside the peers. With none, it compiles them for an H100 and counts the
kernel launches. Either way it times our program, and not TensorFlow's runtime.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend import core, mlir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir as lowering

from benchmarks.meta import measure
from benchmarks.meta.workloads import WORKLOADS, time_calls

# These describe memory, and start nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}


def load(path: Path) -> tuple[Any, list[np.ndarray], float]:
    """The step as a JAX function, its arguments, and the loss that TensorFlow found."""
    with np.load(path.with_suffix(".npz")) as saved:
        arguments, loss = [saved[key] for key in saved if key != "loss"], float(saved["loss"])
    code = mlir.hlo_to_stablehlo(path.read_bytes())

    def lower(context: Any, *operands: Any) -> Any:
        module = lowering.ir.Module.parse(code)
        for function in module.body.operations:  # The CUDA compiler rejects these copies.
            for op in [
                own for own in function.regions[0].blocks[0] if own.operation.name == "mhlo.copy"
            ]:
                op.result.replace_all_uses_with(op.operands[0])
                op.erase()
        symbols = context.module_context
        name = lowering.merge_mlir_modules(symbols.module, "step", module, symbols.symbol_table)
        results = symbols.symbol_table[name].type.results
        return func.CallOp(results, name, list(operands)).results

    with lowering.make_ir_context():
        types = lowering.ir.SymbolTable(lowering.ir.Module.parse(code).operation)[
            "main"
        ].type.results
        dtypes = {"f32": np.float32, "i32": np.int32, "i64": np.int64}
        shapes = [jax.core.ShapedArray(t.shape, dtypes[str(t.element_type)]) for t in types]
    step = core.Primitive("step")
    step.multiple_results = True
    step.def_abstract_eval(lambda *_: shapes)
    lowering.register_lowering(step, lower)
    return jax.jit(step.bind), arguments, loss


def count_launches(step: Any, arguments: list[np.ndarray]) -> int:
    """A library's call counts once, and a loop's body once for each turn."""
    config = Path(__file__).with_name("h100.txtpb").read_text()
    h100 = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    place = jax.sharding.SingleDeviceSharding(h100.devices[0])
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place) for x in arguments]
    text = step.lower(*shapes).compile().as_text()
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    def count(name: str) -> int:
        total = 0
        for line in bodies[name].splitlines():
            op = re.search(r"[\]})] ([a-z-]+)\(", line)[1]
            if op == "while":
                turns = int(re.search(r'known_trip_count":\{"n":"(\d+)', line)[1])
                total += turns * sum(map(count, re.findall(r"(?:body|condition)=(%[\w.-]+)", line)))
            elif op == "call":
                total += count(re.search(r"to_apply=(%[\w.-]+)", line)[1])
            else:
                total += op not in _FREE
        return total

    return count("ENTRY")


def measure_workload(folder: Path, name: str) -> dict[str, float]:
    work = WORKLOADS[name]
    step, arguments, expected = load(folder / f"{name}-1.hlo")
    if not np.isclose(found := float(step(*arguments)[0]), expected, rtol=1e-2):
        raise RuntimeError(
            f"{name}: the loss is {found} under JAX, and {expected} under TensorFlow"
        )
    if jax.default_backend() != "gpu":
        return {"launches": count_launches(step, arguments)}
    step, arguments, _ = load(folder / f"{name}-{work.steps_per_call}.hlo")
    arguments = jax.device_put(arguments)
    ours = time_calls(lambda: jax.block_until_ready(step(*arguments)), work.steps_per_call, 4)
    peers = ("jax_vmap", "torch_cuda_graph")
    return {"t2r": ours["ms"]} | {k: measure(k, work, 4, sys.executable)["ms"] for k in peers}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # The step's number, and the kernel's solve.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The peers need the GPU too.
    if not shutil.which("nvidia-smi"):  # JAX then loads its CUDA compiler without the libraries.
        jax.config.update("jax_platforms", "cpu")
    names = sys.argv[2:] or WORKLOADS
    print(json.dumps({f"gpu_{name}": measure_workload(Path(sys.argv[1]), name) for name in names}))
