"""The one list of techniques, and the choice of each part's layout and techniques for a plan."""

from dataclasses import replace

from diffpace.engine.parts import Denoiser, Part, Parts
from diffpace.engine.seams import check_no_rival
from diffpace.engine.technique import Technique, has_trait
from diffpace.errors import PlanError
from diffpace.families import family_of
from diffpace.plan import Plan
from diffpace.private.diffusers import swaps_processors
from diffpace.techniques.attention_kernel import AttentionKernel
from diffpace.techniques.block_marks import BlockMarks
from diffpace.techniques.cache.dbcache import DBCache
from diffpace.techniques.cache.forecast import OutputForecast
from diffpace.techniques.cache.guidance_reuse import GuidanceReuse
from diffpace.techniques.cache.step_invariant import StepInvariantCache
from diffpace.techniques.compile import Compile
from diffpace.techniques.cuda_graphs import CudaGraphs
from diffpace.techniques.fast_path.family_proof import why_family_fails
from diffpace.techniques.fast_path.technique import FastBlocks, FastLayers
from diffpace.techniques.fast_path.text import FastTextEncoding
from diffpace.techniques.fusion import FusedProjections
from diffpace.techniques.lora.technique import LoraAdapters
from diffpace.techniques.offload.technique import Offload
from diffpace.techniques.parallel.cfg import CfgParallel
from diffpace.techniques.parallel.checks import undescribed_attention
from diffpace.techniques.parallel.context.ring import RingAttention
from diffpace.techniques.parallel.context.sharding import TokenSharding
from diffpace.techniques.parallel.context.ulysses import Ulysses
from diffpace.techniques.parallel.data import DataParallel
from diffpace.techniques.parallel.derived.technique import DerivedLayouts
from diffpace.techniques.parallel.distrifusion import DistriFusion, DistriFusionUNet
from diffpace.techniques.parallel.fsdp import Fsdp
from diffpace.techniques.parallel.pipefusion import PipeFusion
from diffpace.techniques.parallel.processors import AttentionProcessors
from diffpace.techniques.parallel.tensor_parallel import TensorParallel
from diffpace.techniques.parallel.text_encoder import ParallelTextEncoder
from diffpace.techniques.parallel.vae import ParallelVae
from diffpace.techniques.quantization import WeightQuantization
from diffpace.techniques.sparse.technique import SparseAttention
from diffpace.techniques.steps import FewerSteps

# They are installed in this order, and at each seam an earlier one wraps the later ones.
TECHNIQUES: list[type[Technique]] = [
    LoraAdapters,  # first, since it copies the structure of the stock model
    FewerSteps,  # changes the pipeline's arguments, so every other technique sees the steps that really run
    OutputForecast,  # outermost: it sees whole outputs, alike on every rank, and a skipped step sends nothing
    GuidanceReuse,  # drops a branch before the batch is split
    CfgParallel,  # decides whether this rank runs a call at all
    DataParallel,  # splits the samples that cfg has left
    FastBlocks,  # replaces each block's forward, which later techniques wrap
    FastLayers,
    StepInvariantCache,  # after the batch is split, so that it memoizes what this rank really computes
    AttentionProcessors,  # before any technique that needs the attention seam
    TokenSharding,  # makes the call's sequence layout, which the next ones read or refine
    Ulysses,  # first in attention: the ring and the stale KV caches then see a whole chunk's tokens
    RingAttention,  # these four exclude each other; each brings a chunk the keys of the others
    DistriFusion,
    DistriFusionUNet,
    PipeFusion,  # drops the other stages' blocks, so that nothing below quantizes, shards or compiles them
    DBCache,  # decides on this rank's tokens, and skips a block before compile or FSDP touch it
    Offload,  # after the caches, so that a skipped block is not fetched; before the proofs, which need its weights
    DerivedLayouts,  # in place of token sharding and processors; after the cache, which may skip the block
    SparseAttention,  # after Ulysses, which brings it all the tokens of some heads
    AttentionKernel,  # last in attention
    WeightQuantization,  # quantizes whole weights, so that their values are the same under every tp
    TensorParallel,
    FusedProjections,  # packs the weights as tp has left them
    Compile,  # after every change to a block's forward, which it traces
    CudaGraphs,  # innermost at the seam around each block, so that it captures the block alone
    Fsdp,  # last to touch the weights: it shards whatever is left on this rank
    BlockMarks,  # innermost, so that a block which is skipped gets no mark
    FastTextEncoding,
    ParallelTextEncoder,  # after quantization, as tp is
    ParallelVae,
]

_FOLLOW_A_FAMILY = {FastBlocks, StepInvariantCache, AttentionProcessors, TokenSharding, FusedProjections}
"""These carry out a written description. A model with a derived layout runs its stock code, under `DerivedLayouts`."""


def techniques_in(plan: Plan) -> list[type[Technique]]:
    """The techniques that the plan's keys turn on."""
    return [technique for technique in TECHNIQUES if technique.is_in(plan)]


def check_machine(plan: Plan) -> list[str]:
    """Raises PlanError if this machine cannot run the plan, or returns remarks on where it gains little here."""
    return list(filter(None, (technique.check_machine(plan) for technique in techniques_in(plan))))


def techniques_for(plan: Plan, part: Part) -> list[type[Technique]]:
    """The techniques to install on one part, with those that they need, in order."""
    chosen = {technique for technique in TECHNIQUES if part.role in technique.roles and technique.applies(plan, part)}
    chosen |= {needed for technique in chosen for needed in technique.needs(plan, part)}
    if isinstance(part, Denoiser) and part.layout.needs_proof:
        chosen -= _FOLLOW_A_FAMILY
    return [technique for technique in TECHNIQUES if technique in chosen]


def parts_under(plan: Plan, parts: Parts) -> Parts:
    """The parts, with the layout that each denoiser has under the plan."""
    return choose_layouts(plan, parts)[0]


def choose_layouts(plan: Plan, parts: Parts) -> tuple[Parts, list[str]]:
    """A denoiser keeps its written layout if that covers the plan and passes its proof. Otherwise one is derived.

    Returns the parts, and for each family that failed its proof, what that costs the user and why.
    """
    denoisers, losses = [], []
    for model in parts.denoisers:
        family = family_of(model.module)
        if family is None or model.layout.needs_proof or model.has_plan:
            denoisers.append(model)
        elif not _family_covers(model, plan, parts.pipeline):
            denoisers.append(model.derived())
        elif loss := why_family_fails(family, plan, techniques_for):
            denoisers.append(model.derived())
            losses.append(loss)
        else:
            denoisers.append(model)
    return replace(parts, denoisers=denoisers), losses


def _family_covers(model: Denoiser, plan: Plan, pipeline: object) -> bool:
    """Whether the written layout describes all that the plan's techniques need."""
    layout = model.layout
    if has_trait(techniques_in(plan), "has_stale_keys"):  # these have no derived form, and their checks say so
        return True
    has_cacheable_blocks = layout.chained and not layout.attention_only and not model.is_controlnet
    if DBCache.is_in(plan) and has_cacheable_blocks and not all(kind.streams for kind in layout.blocks):
        return False
    if not (plan.shards_blocks or has_trait(techniques_in(plan), "changes_attention")):
        return True
    has_tokens = not plan.shards_tokens or bool(layout.tokens) or layout.attention_only
    has_weights = not TensorParallel.is_in(plan) or bool(layout.weights)
    has_processors = bool(layout.attention) and not model.foreign_processors() and not swaps_processors(pipeline)
    return has_tokens and has_weights and has_processors and not undescribed_attention(model)


def changes_weights(plan: Plan, part: Part) -> bool:
    return has_trait(techniques_for(plan, part), "changes_weights")


def plan_for(part: Part, plan: Plan, *, own_images: bool) -> Plan:
    """The plan as one part sees it. Replicas with images of their own share no encoder or VAE, so those get no dp."""
    return replace(plan, dp=1, fsdp=1) if own_images and part.role in ("encoder", "vae") else plan


def check_plan(parts: Parts, plan: Plan, *, own_images: bool = False) -> list[str]:
    """Raises PlanError, or returns remarks on where the plan gains little. No weight is read.

    With `own_images` the caller gives each replica its own images, so `dp` needs nothing of the model.
    """
    parts, losses = choose_layouts(plan, parts)
    try:
        remarks = _check_techniques(parts, plan, own_images=own_images)
    except PlanError as refusal:
        if losses:
            raise PlanError(f"{losses[0]} {refusal}") from None
        raise
    return list(dict.fromkeys(filter(None, [*losses, *remarks])))


def _check_techniques(parts: Parts, plan: Plan, *, own_images: bool) -> list[str | None]:
    for technique in TECHNIQUES:
        if not (own_images and technique is DataParallel):
            technique.check_pipeline(plan, parts)
    if plan.devices > 1:
        for model in parts.denoisers:
            check_no_rival(model)
    remarks = []
    for part in parts.all():
        if not part.has_plan:
            techniques = techniques_for(plan_for(part, plan, own_images=own_images), part)
            # What the user asked for is checked first, since its refusal says more than that of what it needs.
            techniques.sort(key=lambda technique: not technique.is_in(plan))
            remarks += [technique.check(plan, part) for technique in techniques]
    return remarks
