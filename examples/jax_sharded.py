"""Times and profiles a JAX function that is sharded over data, fsdp and tensor axes, on eight CPU devices.

pip install jax
python examples/jax_sharded.py runs/jax
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import diffpace

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
AXES = {"data": 2, "fsdp": 2, "tensor": 2}
mesh = jax.make_mesh(tuple(AXES.values()), tuple(AXES), axis_types=(AxisType.Auto,) * len(AXES))


def spread(shape: tuple[int, ...], *axes: object) -> jax.Array:
    values = jax.random.normal(jax.random.key(0), shape) / shape[0] ** 0.5
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*axes)))


@jax.jit
def denoise(tokens: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    for _ in range(4):
        tokens += jnp.tanh(tokens @ up) @ down
    return tokens


arguments = (
    spread((8, 64, 256), ("data", "fsdp")),
    spread((256, 1024), "fsdp", "tensor"),
    spread((1024, 256), "tensor", "fsdp"),
)
out = Path(sys.argv[1])
out.mkdir(parents=True)

timing = diffpace.measure(lambda: denoise(*arguments))
print(timing)
settings = {f"ici_{axis}_parallelism": size for axis, size in AXES.items()}
(out / "metrics.json").write_text(json.dumps(timing.metrics(model_name="mlp", **settings), indent=2))

with jax.profiler.trace(out / "traces"):
    denoise(*arguments).block_until_ready()
print(diffpace.analyze(out / "traces"))
