"""The real architectures, on the meta device."""

import pytest
import torch

import diffpace
from diffpace.families import all_families
from diffpace.loading.build import open_pipeline
from diffpace.results.schema import Model
from diffpace.workers.memory import parameter_bytes

PARAMETERS = {
    "flux.1-dev": {"transformer": 11_901_408_320, "text_encoder_2": 4_762_310_656, "vae": 83_819_683},
    "flux.1-schnell": {"transformer": 11_891_178_560},
    "flux.2-dev": {"transformer": 32_223_281_152, "text_encoder": 24_011_361_280, "vae": 84_046_115},
    "sd3-medium": {"transformer": 2_028_328_000, "text_encoder": 123_650_304, "text_encoder_2": 694_659_840},
    "pixart-xl": {"transformer": 611_349_152, "vae": 83_653_863},
    "wan2.1-1.3b": {"transformer": 1_418_996_800, "text_encoder": 5_680_910_336, "vae": 126_892_531},
    "wan2.1-14b": {"transformer": 14_288_491_584},
    "wan2.2-t2v-a14b": {"transformer": 14_288_491_584, "transformer_2": 14_288_491_584},
    "wan2.2-ti2v-5b": {"transformer": 4_999_787_712, "vae": 704_688_668},
    "qwen-image": {"transformer": 20_430_401_088, "text_encoder": 8_292_166_656},
    "qwen-image-edit": {"transformer": 20_430_401_088, "text_encoder": 8_292_166_656},
    "flux.1-kontext": {"transformer": 11_901_408_320},
    "flux.2-klein-4b": {"transformer": 3_875_544_576, "text_encoder": 4_022_468_096},
    "flux.2-klein-9b": {"transformer": 9_078_581_248},
    "z-image": {"transformer": 6_154_908_736},
    "z-image-turbo": {"transformer": 6_154_908_736, "text_encoder": 4_022_468_096, "vae": 83_819_683},
    "ltx-2": {"transformer": 18_876_174_592, "text_encoder": 12_187_325_040},
    "hunyuanvideo-1.5": {"transformer": 8_326_608_160},
    "hunyuanvideo-1.5-720p": {"transformer": 8_326_608_160},
    "cogvideox-2b": {"transformer": 1_693_783_872, "text_encoder": 4_762_310_656},
    "cogvideox-5b": {"transformer": 5_570_283_072},
    "sd2.1": {"unet": 865_910_724, "text_encoder": 340_387_840},
    "sdxl": {"unet": 2_567_463_684},
}
WITH_FAMILY = [name for family in all_families() for name in family.presets]


def meta_pipeline(name):
    return open_pipeline(Model(name=f"random:{name}"), torch.bfloat16, None).pipeline


@pytest.mark.parametrize("name", PARAMETERS)
def test_presets_have_the_real_models_parameter_counts(name):
    pipe = meta_pipeline(name)
    counts = {part: sum(weight.numel() for weight in getattr(pipe, part).parameters()) for part in PARAMETERS[name]}
    assert counts == PARAMETERS[name]


def test_chroma_has_its_published_8_9_billion_parameters():
    assert round(sum(weight.numel() for weight in meta_pipeline("chroma").transformer.parameters()), -7) == 8.9e9


def share_under_tp(name):
    model = meta_pipeline(name).transformer
    whole = parameter_bytes(model)
    return parameter_bytes(diffpace.apply(model, "tp=2")) / whole


@pytest.mark.parametrize("name", [name for name in WITH_FAMILY if "transformer" in PARAMETERS.get(name, ())])
@pytest.mark.thinned(at_most=3)
def test_under_tp_a_rank_holds_at_most_55_percent(on_ranks, name):
    assert all(0.5 <= share <= 0.55 for share in on_ranks(2, share_under_tp, name))


def dry_run_flux2(plan):
    model = diffpace.apply(meta_pipeline("flux.2-dev").transformer, plan)
    shapes = {"hidden_states": (1, 4096, 128), "encoder_hidden_states": (1, 512, 15360), "timestep": (1,)}
    shapes |= {"guidance": (1,), "img_ids": (1, 4096, 4), "txt_ids": (1, 512, 4)}
    arguments = {name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
    return tuple(model(**arguments)[0].shape)


@pytest.mark.parametrize("plan", ["tp=2,ulysses=2", "ulysses=2,ring=2"])
def test_full_size_flux2_runs_on_the_meta_device(on_ranks, plan):
    assert on_ranks(4, dry_run_flux2, plan) == [(1, 4096, 128)] * 4
