"""Sparse attention on one core: its speed, its memory, and its error on trained layers.

python benchmarks/sparse.py [attention] [block] [memory] [error]
"""

import argparse
import math
import multiprocessing
import resource
from functools import partial
from unittest import mock

import diffusers
import skimage.data
import torch
import torch.nn.functional as F
from ratios import median_seconds, ratio
from rounds import STOCK, measure, put_under

from diffpace.commands.cases.perceptual import load_network
from diffpace.techniques.sparse import kernel

EVERYWHERE = "sparse.warmup=0,sparse.dense_blocks=0"
CPU = torch.device("cpu")
PHOTOGRAPHS = "astronaut", "coffee", "chelsea", "rocket"


def dense(query, key, value):
    return F.scaled_dot_product_attention(*(tensor.transpose(1, 2) for tensor in (query, key, value))).transpose(1, 2)


def sparse(query, key, value, grid, share, start=0):
    tiling = kernel.tile(grid, start, [range(query.shape[1])], CPU)
    return kernel.attend_sparsely(query, key, value, None, tiling, share, lambda own, _: dense(own, key, value))


def two_heads(plan):
    """Each round also lays out the blocks, which a model does once."""
    grid = 10, 40, 40
    tensors = torch.randn(3, 1, math.prod(grid), 2, 128)
    return lambda _: (sparse(*tensors, grid, plan.sparse) if plan.sparse else dense(*tensors)).shape


def attention():
    samples = measure(two_heads, ["single", "sparse=0.2", "sparse=0.1"], 5, warm_up=1)
    baseline = samples.pop("single")
    for plan, own in samples.items():
        print(f"Attention over 16,000 tokens under {plan}: {ratio(baseline, own)} the dense kernel", flush=True)


def wan_block(plan):
    """Wan 2.1 1.3B with one block, on 81 frames of 832 x 480: 32,760 tokens. Its stem and head are timed too."""
    torch.manual_seed(0)
    model = put_under(diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=1).eval(), plan)
    inputs = torch.randn(1, 16, 21, 60, 104), torch.tensor([900.0]), torch.randn(1, 512, 4096)
    return lambda _: model(*inputs)[0].shape


def block():
    plan = f"sparse=0.2,{EVERYWHERE}"
    samples = measure(wan_block, [STOCK, plan], 2, warm_up=0)
    print(f"A block of Wan 1.3B at 480p: {median_seconds(samples[STOCK]):.0f} s in stock,", end=" ")
    print(f"and {ratio(samples[STOCK], samples[plan])} as fast under sparse=0.2", flush=True)


def added_mib(frames):
    torch.set_num_threads(1)
    sparse(*torch.randn(3, 1, 1600, 1, 128), (1, 40, 40), 0.1)  # loads the libraries' code
    tensors = torch.randn(3, 1, frames * 1600, 1, 128)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    sparse(*tensors, (frames, 40, 40), 0.1)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def memory():
    for frames in (10, 30, 100):
        with multiprocessing.get_context("fork").Pool(1) as process:
            mib = process.apply(added_mib, [frames])
        print(
            f"One head over {frames * 1600:,} tokens takes {mib:.0f} MiB: {mib * 1024 / frames / 1600:.1f} KiB a token"
        )


def attention_inputs(photograph):
    """Query, key and value of each of DINOv2's layers, on 64 x 64 patches after its class token."""
    pixels = torch.tensor(getattr(skimage.data, photograph)()).permute(2, 0, 1)[None] / 255
    pixels = F.interpolate(pixels, (896, 896), mode="bicubic")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attend:
        load_network()((pixels - mean) / deviation)
    return [[tensor.transpose(1, 2) for tensor in call.args[:3]] for call in attend.call_args_list]


def without_the_means(queries, keys, values, bias, kept, first_mean):
    return kernel.by_gathering(
        queries, keys, values, bias.index_fill(2, torch.arange(first_mean, bias.shape[2]), -1e30), kept, first_mean
    )


@torch.no_grad()
def error():
    """Of each layer's attention output, relative to its norm, with a quarter of the blocks kept."""
    quarter, errors = partial(sparse, grid=(64, 64), share=0.25, start=1), []
    for photograph in PHOTOGRAPHS:
        for tensors in attention_inputs(photograph):
            with mock.patch.object(torch.ops.diffpace, "sparse_attention", without_the_means):
                dropped = quarter(*tensors)
            true = dense(*tensors)
            errors.append([(found - true).norm() / true.norm() for found in (quarter(*tensors), dropped)])
    by_layer = torch.tensor(errors).view(len(PHOTOGRAPHS), -1, 2)
    print("| Layer | Rest pooled: mean | worst | Rest dropped: mean | worst |\n" + "| --- " * 5 + "|")
    for layer, own in [*enumerate(by_layer.unbind(1)), ("All", by_layer.flatten(0, 1))]:
        print(f"| {layer} |", *(f"{way.mean():.3f} | {way.max():.3f} |" for way in own.unbind(1)))
    print(f"Pooling errs less than dropping in {int((by_layer[..., 0] < by_layer[..., 1]).sum())} of {len(errors)}.")


def main():
    parts = {part.__name__: part for part in (memory, attention, block, error)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
