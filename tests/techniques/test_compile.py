"""`compile`: whole blocks, once for all steps, under every plan."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters

import diffpace
from diffpace import Plan
from diffpace.engine.installation import runtime_of
from diffpace.utils import patching
from tests import models
from tests.models import error
from tests.pool import Pools
from tests.rounding import same_rounding
from tests.techniques.test_dbcache import CACHE, run


@same_rounding()
def compare(family, plan, backend, shape, **config):
    """Returns the error against the same plan uncompiled, and the graphs that were made."""
    calls = models.trajectory(family, 4, **shape)
    eager, model = (models.denoiser(family, heads=3, **config) for _ in range(2))
    expected = run(diffpace.apply(eager, plan), calls)[0]
    torch.compiler.reset()
    counters.clear()
    patching.decorated.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        if backend != "inductor":  # tracing is what depends on the family, and is much quicker without generating code
            trace = functools.partial(torch.compile, backend=backend)
            patch.setattr(torch, "compile", lambda function, options, **more: trace(function, **more))
        diffpace.apply(model, f"{plan},compile")
    first = run(model, calls[:2])[0]  # with stale keys, the second step is the first of its kind
    graphs = counters["stats"]["unique_graphs"]
    ours = torch.cat([first, run(model, calls[2:])[0]])
    assert not counters["graph_break"], list(counters["graph_break"])
    assert counters["stats"]["unique_graphs"] == graphs
    traffic = [
        [(axis.calls, axis.bytes) for axis in runtime_of(each).mesh.axes if axis.name != "tp"]
        for each in (eager, model)
    ]
    assert traffic[0] == traffic[1]
    patching.decorated.cache_clear()
    return error(ours, expected), graphs


@pytest.mark.parametrize(
    ("family", "plan", "most_graphs"),
    [
        ("flux", f"tp=2,ulysses=2,quant=nf4,{CACHE},cache.threshold=1,cache.max_run=1", 3),
        ("flux2", "ulysses=2,wire=fp8,quant=int8", 2),
        ("sd3.5", "patch=2,patch.warmup=1", 2),
        ("sd3", "tp=2,overlap=off", 2),
        ("pixart", "pp=2", 3),
        ("pixart", "dp=2,fsdp=2", 2),
        ("wan", "tp=2,quant=fp8", 2),
        ("qwen-image", "ring=2", 2),
        ("flux", "ulysses=2,overlap=always,quant=int8-w8a8", 2),
        ("pixart", "offload,offload.resident=0", 1),
        ("ddpm", "patch=2,patch.warmup=1", 11),
    ],
)
@pytest.mark.thinned(at_most=2)
def test_blocks_compile_whole_and_once(on_ranks, family, plan, most_graphs):
    """A graph for each kind of block and layout of its inputs: the first block's are views of the whole streams."""
    for relative_error, graphs in on_ranks(Plan.parse(plan).devices, compare, family, plan, "aot_eager", {}):
        assert relative_error < 1e-5
        assert 0 < graphs <= most_graphs


def test_a_unet_with_its_tokens_cut_inside_the_blocks(on_ranks):
    small = {
        "block_out_channels": (24,),
        "down_block_types": ("CrossAttnDownBlock2D",),
        "transformer_layers_per_block": 1,
    }
    small |= {"up_block_types": ("UpBlock2D",), "mid_block_type": None}
    for relative_error, graphs in on_ranks(2, compare, "sdxl", "ulysses=2", "aot_eager", {}, **small):
        assert relative_error < 1e-5 and 0 < graphs <= 3


def many_sizes(family, plan):
    """The worst error against stock over five sizes and five lengths of prompt, and the graphs that were made."""
    stock, model, errors = models.denoiser(family, heads=3), models.denoiser(family, heads=3), []
    shapes = [(4, 4, 7), (6, 4, 7), (5, 7, 7), (8, 3, 7), (8, 8, 7), (4, 4, 9), (4, 4, 12), (8, 8, 24), (6, 4, 16)]
    torch.compiler.reset()
    counters.clear()
    patching.decorated.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        trace = functools.partial(torch.compile, backend="aot_eager")
        patch.setattr(torch, "compile", lambda function, options, **more: trace(function, **more))
        diffpace.apply(model, f"{plan},compile")
    for rows, columns, text in shapes:
        arguments = models.inputs(family, rows=rows, columns=columns, text=text, batch=1)
        errors.append(error(model(**arguments)[0], stock(**arguments)[0]))
    patching.decorated.cache_clear()
    assert not counters["graph_break"], list(counters["graph_break"])
    return max(errors), counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("family", "plan", "kinds"),
    [
        ("qwen-image", "ring=2", 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("flux", "single", 2),
                ("flux", "ulysses=2", 2),
                ("flux2", "ulysses=3", 2),
                ("wan", "tp=2", 1),
                ("pixart", "ulysses=2", 1),
            ]
        ),
    ],
)
def test_any_size_and_prompt_compiles_each_kind_of_block_twice(on_ranks, family, plan, kinds):
    for relative_error, graphs in on_ranks(Plan.parse(plan).devices, many_sizes, family, plan):
        assert relative_error < 1e-5 and graphs == 2 * kinds


def test_projections_stay_fused_in_a_compiled_block(monkeypatch):
    linears = []

    def counting(graph, _):
        linears.append(sum(node.target is torch.nn.functional.linear for node in graph.graph.nodes))
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, compile=torch.compile, **_: compile(function, backend=counting)
    )
    patching.decorated.cache_clear()
    diffpace.apply(models.denoiser("flux"), "compile")(**models.inputs("flux"))
    patching.decorated.cache_clear()
    assert linears == [2 * 5, 4]  # for each stream: AdaLN, QKV, the output and the MLP's two, or in a single block one


def with_inductor(family, plan, side):
    shape = {"rows": side, "columns": side, "batch": 1}
    relative_error, graphs = compare(family, plan, "inductor", shape, num_layers=1, num_single_layers=1)
    return relative_error, graphs, counters["inductor"]["fxgraph_cache_hit"]


@pytest.mark.slow
def test_uneven_shards_and_code_that_the_next_run_reuses(fork_server):
    for _ in range(2):
        with Pools() as pools:
            results = pools.run(2, with_inductor, "flux", "ulysses=2", 15)
        assert max(relative_error for relative_error, _, _ in results) < 1e-5
    assert [reused == graphs for _, graphs, reused in results] == [True, True]


def test_a_model_of_no_family(monkeypatch):
    monkeypatch.setattr(
        torch, "compile", lambda function, compile=torch.compile, **_: compile(function, backend="eager")
    )

    class Stack(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in "ab")

        def forward(self, sample):
            return functools.reduce(lambda x, layer: layer(x), self.layers, sample)

    model, sample = Stack(), torch.randn(3, 4)
    expected = model(sample).detach()
    assert error(diffpace.apply(model, "compile")(sample), expected) < 1e-5
    with pytest.raises(diffpace.PlanError, match="no list of blocks"):
        diffpace.apply(torch.nn.Linear(2, 2), "compile")


def negate_by_hook(layer):
    layer.register_forward_hook(lambda _layer, _args, output: -output)


def negate_by_forward(layer):
    layer.forward = functools.partial(lambda forward, tokens: -forward(tokens), layer.forward)


@pytest.mark.parametrize("change", [negate_by_hook, negate_by_forward])
@pytest.mark.parametrize("layer", ["proj_out", "proj_mlp", "norm.norm", "attn.to_q"])
@pytest.mark.thinned(2)
def test_a_block_with_a_changed_layer_does_not_run_the_code_of_the_others(monkeypatch, layer, change):
    trace = functools.partial(torch.compile, backend="eager")
    monkeypatch.setattr(torch, "compile", lambda function, options, **more: trace(function, **more))
    torch.compiler.reset()
    patching.decorated.cache_clear()
    stock, ours = models.denoiser("flux"), diffpace.apply(models.denoiser("flux"), "compile")
    patching.decorated.cache_clear()
    call = models.inputs("flux", batch=1)
    with torch.no_grad():
        ours(**call)
        for model in (stock, ours):
            change(model.single_transformer_blocks[1].get_submodule(layer))
        assert error(ours(**call)[0], stock(**call)[0]) < 1e-5
