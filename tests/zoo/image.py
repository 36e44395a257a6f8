"""The denoisers of images."""

import torch
from torch.nn.functional import pad

from tests.zoo.entry import (
    AXES,
    BATCH,
    CHANNELS,
    COLUMNS,
    FF_DIM,
    GROUPED_WIDTH,
    HEAD_DIM,
    HEADS,
    LATENT_STACK,
    POOLED_DIM,
    ROWS,
    SECOND_TEXT,
    STACK,
    TEXT,
    TEXT_DIM,
    TOKENS,
    WIDTH,
    Entry,
    embeddings,
    grid,
    minimax_call,
    minimax_config,
)

_FLUX = dict(STACK, num_single_layers=2, in_channels=CHANNELS, joint_attention_dim=TEXT_DIM, axes_dims_rope=AXES)
_FLUX2 = dict(_FLUX, axes_dims_rope=(2, 2, 2, 2))
_COGVIEW = dict(LATENT_STACK, text_embed_dim=TEXT_DIM, time_embed_dim=16, condition_dim=4)
_JOY = dict(
    num_layers=3,
    num_attention_heads=HEADS,
    hidden_size=WIDTH,
    in_channels=CHANNELS,
    text_dim=TEXT_DIM,
    rope_dim_list=AXES,
)
_LUMINA = dict(
    num_layers=3, num_attention_heads=6, num_kv_heads=3, hidden_size=GROUPED_WIDTH, in_channels=CHANNELS, multiple_of=8
)
_Z_IMAGE = dict(
    n_layers=3,
    n_refiner_layers=1,
    n_heads=6,
    dim=GROUPED_WIDTH,
    in_channels=CHANNELS,
    cap_feat_dim=TEXT_DIM,
    axes_dims=AXES,
    axes_lens=(128, 16, 16),
)
_QWEN = dict(STACK, in_channels=4 * CHANNELS, out_channels=CHANNELS, joint_attention_dim=TEXT_DIM, axes_dims_rope=AXES)
_JOINT = dict(joint_attention_dim=TEXT_DIM, caption_projection_dim=WIDTH, sample_size=16)


def _flux(s, timestep, **more):
    return s.call(s.tokens(), timestep, img_ids=grid(1, ROWS, COLUMNS), txt_ids=torch.zeros(TEXT, 3)) | more


def _joint_mask(s):
    return pad(s.mask().bool(), (0, TOKENS), value=True)


def _four_axes(*repeats):
    return dict(img_ids=grid(1, ROWS, COLUMNS, 1).repeat(*repeats), txt_ids=grid(1, 1, 1, TEXT).repeat(*repeats))


def _sizes(*names):
    sizes = {name: torch.tensor([[16.0 * ROWS, 16.0 * COLUMNS]] * BATCH) for name in names}
    return dict(sizes, crop_coords=torch.zeros(BATCH, 2))


def _qwen(s, shape):
    return s.call(s.tokens(4 * CHANNELS), s.fraction, encoder_hidden_states_mask=s.mask(), img_shapes=[shape] * BATCH)


def _qwen21(s):
    """The first step, which fills the cache. The image comes in slots of 2 x 2 tokens."""
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    return s.call(
        s.noise(20, CHANNELS),
        s.fraction,
        encoder_hidden_states_mask=s.mask(),
        img_shapes=[[(1, 2, 10)]] * BATCH,
        img_mask=(torch.arange(TEXT + 5) >= TEXT).repeat(BATCH, 1),
        kv_cache=QwenImage21KVCache(3),
        kv_cache_mode="extract",
    )


def _hunyuan_dit(s):
    rotary = embeddings().get_2d_rotary_pos_embed(
        HEAD_DIM, ((0, 0), (ROWS, COLUMNS)), (ROWS, COLUMNS), output_type="pt"
    )
    return s.call(
        s.image(),
        text_embedding_mask=s.mask(),
        encoder_hidden_states_t5=s.prompt(SECOND_TEXT + 1, 16),
        text_embedding_mask_t5=s.mask(SECOND_TEXT + 1),
        image_meta_size=torch.tensor([[80.0, 112, 80, 112, 0, 0]] * BATCH),
        style=torch.zeros(BATCH, dtype=torch.long),
        image_rotary_emb=rotary,
    )


_IDEOGRAM = dict(
    STACK,
    in_channels=CHANNELS,
    intermediate_size=FF_DIM,
    adaln_dim=16,
    llm_features_dim=TEXT_DIM,
    mrope_section=(2, 1, 1),
)


def _ideogram(s):
    """One sequence of padding, text and image."""
    position = torch.arange(TEXT + TOKENS) - (TEXT - s.lengths())[:, None]
    indicator = torch.where(torch.arange(TEXT + TOKENS) < TEXT, 3, 2) * (position >= 0)
    position_ids = position.clamp(min=0)[..., None].repeat(1, 1, 3)
    position_ids[:, TEXT:] = grid(1, ROWS, COLUMNS).long() + 65536
    return dict(
        hidden_states=pad(s.tokens(), (0, 0, TEXT, 0)),
        timestep=s.fraction,
        encoder_hidden_states=pad(s.prompt(), (0, 0, 0, TOKENS)),
        position_ids=position_ids,
        segment_ids=torch.where(position >= 0, 1, -1),
        indicator=indicator,
    )


def _omnigen(s):
    """Padding, text, a token for the time, and the image. Only the text is causal."""
    index = torch.arange(TEXT + 1 + TOKENS)
    position = index - (TEXT - s.lengths())[:, None]
    sees = ((index <= index[:, None]) | (index[:, None] > TEXT)) & (position >= 0)[:, None]
    return dict(
        hidden_states=s.image(),
        timestep=s.fraction,
        input_ids=(1 + s.integers(19, BATCH, TEXT)) * (position[:, :TEXT] >= 0),
        input_img_latents=[],
        input_image_sizes={},
        attention_mask=(sees | (position < 0)[..., None]).float(),
        position_ids=position.clamp(min=0),
    )


ENTRIES = {
    "AuraFlowTransformer2DModel": Entry(
        dict(
            _JOINT,
            num_mmdit_layers=2,
            num_single_dit_layers=3,
            num_attention_heads=HEADS,
            attention_head_dim=HEAD_DIM,
            pos_embed_max_size=64,
        ),
        lambda s: s.call(s.image(), s.fraction),
    ),
    "BriaTransformer2DModel": Entry(_FLUX, lambda s: _flux(s, s.timestep)),
    "BriaFiboTransformer2DModel": Entry(
        dict(_FLUX, text_encoder_dim=10),
        lambda s: _flux(
            s,
            s.timestep,
            text_encoder_layers=[s.prompt(width=10) for _ in range(5)],
            joint_attention_kwargs=dict(attention_mask=_joint_mask(s)[:, None, None]),
        ),
    ),
    "BriaFibo2Transformer2DModel": Entry(
        dict(
            _Z_IMAGE,
            injection_layer_ids=(1,),
            perceiver_num_layers=1,
            min_num_gist_tokens=7,
            max_num_gist_tokens=13,
            gist_step=1,
            gist_min_text_len=2,
            gist_max_text_len=7,
        ),
        lambda s: s.call(
            s.image(),
            s.fraction,
            encoder_hidden_states=s.noise(2, TEXT, TEXT_DIM),
            encoder_attention_mask=s.mask().bool(),
        ),
    ),
    "ChromaTransformer2DModel": Entry(
        dict(_FLUX, approximator_num_channels=16, approximator_hidden_dim=24, approximator_layers=1),
        lambda s: _flux(s, s.fraction, attention_mask=_joint_mask(s)),
    ),
    "CogView3PlusTransformer2DModel": Entry(
        dict(_COGVIEW, pos_embed_max_size=8), lambda s: s.call(s.image(), **_sizes("original_size", "target_size"))
    ),
    "CogView4Transformer2DModel": Entry(
        dict(_COGVIEW, rope_axes_dim=(16, 16)), lambda s: s.call(s.image(), **_sizes("original_size", "target_size"))
    ),
    "DiTTransformer2DModel": Entry(
        dict(STACK, out_channels=2 * CHANNELS, sample_size=14, num_embeds_ada_norm=10),
        lambda s: dict(
            hidden_states=s.noise(CHANNELS, 14, 14), timestep=s.timestep.long(), class_labels=s.integers(10, BATCH)
        ),
    ),
    "ErnieImageTransformer2DModel": Entry(
        dict(
            num_layers=3,
            num_attention_heads=HEADS,
            hidden_size=WIDTH,
            ffn_hidden_size=FF_DIM,
            in_channels=CHANNELS,
            out_channels=CHANNELS,
            text_in_dim=TEXT_DIM,
            rope_axes_dim=AXES,
        ),
        lambda s: dict(hidden_states=s.image(patch=1), timestep=s.timestep, text_bth=s.prompt(), text_lens=s.lengths()),
    ),
    "FluxTransformer2DModel": Entry(
        dict(_FLUX, pooled_projection_dim=POOLED_DIM, guidance_embeds=True),
        lambda s: _flux(s, s.fraction, pooled_projections=s.noise(POOLED_DIM), guidance=torch.full((BATCH,), 3.5)),
    ),
    "Flux2Transformer2DModel": Entry(
        dict(_FLUX2, timestep_guidance_channels=16),
        lambda s: _flux(s, s.fraction, guidance=torch.full((BATCH,), 4.0), **_four_axes(BATCH, 1, 1)),
    ),
    "Flux3Transformer2DModel": Entry(
        dict(_FLUX2, num_layers=2, num_single_layers=3, cond_in_channels=CHANNELS, timestep_channels=16),
        lambda s: _flux(s, s.fraction, **_four_axes(1, 1)),
    ),
    "GlmImageTransformer2DModel": Entry(
        dict(_COGVIEW, prior_vq_quantizer_codebook_size=20),
        lambda s: s.call(
            s.image(),
            prior_token_id=s.integers(20, BATCH, TOKENS),
            prior_token_drop=torch.zeros(BATCH, TOKENS, dtype=torch.bool),
            **_sizes("target_size"),
        ),
    ),
    # It pads an image that is not square to the 49 tokens of max_resolution.
    "HiDreamImageTransformer2DModel": Entry(
        dict(
            LATENT_STACK,
            num_single_layers=2,
            patch_size=2,
            caption_channels=(TEXT_DIM, 10),
            text_emb_dim=POOLED_DIM,
            axes_dims_rope=AXES,
            max_resolution=(14, 14),
            llama_layers=(0, 1, 2, 3, 3),
        ),
        lambda s: dict(
            hidden_states=s.image(),
            timesteps=s.timestep,
            encoder_hidden_states_t5=s.prompt(),
            encoder_hidden_states_llama3=s.randn(4, BATCH, SECOND_TEXT, 10),
            pooled_embeds=s.noise(POOLED_DIM),
        ),
    ),
    "HunyuanDiT2DModel": Entry(
        dict(
            STACK,
            num_layers=4,
            in_channels=CHANNELS,
            patch_size=2,
            hidden_size=WIDTH,
            cross_attention_dim=TEXT_DIM,
            cross_attention_dim_t5=16,
            pooled_projection_dim=POOLED_DIM,
            text_len=TEXT,
            text_len_t5=SECOND_TEXT + 1,
        ),
        _hunyuan_dit,
    ),
    "HunyuanImageTransformer2DModel": Entry(
        dict(
            LATENT_STACK,
            num_single_layers=2,
            num_refiner_layers=1,
            text_embed_dim=TEXT_DIM,
            text_embed_2_dim=10,
            rope_axes_dim=(4, 4),
        ),
        lambda s: s.masked_call(
            s.image(patch=1),
            encoder_hidden_states_2=s.prompt(SECOND_TEXT + 1, 10),
            encoder_attention_mask_2=s.mask(SECOND_TEXT + 1),
        ),
    ),
    "Ideogram4Transformer2DModel": Entry(_IDEOGRAM, _ideogram),
    "Ideogram46Transformer2DModel": Entry(dict(_IDEOGRAM, ref_in_channels=CHANNELS), _ideogram),
    # A reference and the target, which makes an even count.
    "JoyImageEditTransformer3DModel": Entry(_JOY, lambda s: s.call(s.noise(2, CHANNELS, 1, 2 * ROWS, 2 * COLUMNS))),
    "JoyImageEditPlusTransformer3DModel": Entry(
        _JOY,
        lambda s: s.call(
            s.noise(TOKENS + 12, CHANNELS, 1, 2, 2),
            encoder_hidden_states_mask=s.mask(),
            shape_list=[[(1, ROWS, COLUMNS), (1, 3, 4)], [(1, ROWS, COLUMNS), (1, 3, 3)]],
        ),
    ),
    "Krea2Transformer2DModel": Entry(
        dict(
            STACK,
            num_attention_heads=6,
            num_key_value_heads=3,
            in_channels=CHANNELS,
            intermediate_size=FF_DIM,
            timestep_embed_dim=16,
            axes_dims_rope=AXES,
            text_hidden_dim=16,
            num_text_layers=7,
            text_num_attention_heads=HEADS,
            text_num_key_value_heads=HEADS,
            text_intermediate_size=24,
            num_layerwise_text_blocks=1,
            num_refiner_text_blocks=1,
        ),
        lambda s: s.call(
            s.tokens(),
            s.fraction,
            encoder_hidden_states=s.noise(TEXT, 7, 16),
            encoder_attention_mask=s.mask().bool(),
            position_ids=pad(grid(1, ROWS, COLUMNS), (0, 0, TEXT, 0)),
        ),
    ),
    "LongCatImageTransformer2DModel": Entry(
        _FLUX, lambda s: _flux(s, s.fraction, txt_ids=grid(1, TEXT, 1)[:, [0, 1, 1]])
    ),
    "LuminaNextDiT2DModel": Entry(
        dict(_LUMINA, cross_attention_dim=TEXT_DIM),
        lambda s: s.call(
            s.image(),
            s.fraction,
            encoder_mask=s.mask(),
            image_rotary_emb=embeddings().get_2d_rotary_pos_embed_lumina(HEAD_DIM, 16, 16),
            cross_attention_kwargs=dict(base_sequence_length=64),
        ),
    ),
    "Lumina2Transformer2DModel": Entry(
        dict(_LUMINA, num_refiner_layers=1, axes_dim_rope=AXES, axes_lens=(32, 16, 16), cap_feat_dim=TEXT_DIM),
        lambda s: s.masked_call(s.image(), s.fraction),
    ),
    "MiniMaxH3ImageTransformer2DModel": Entry(
        minimax_config(num_pdd_heads=2),
        lambda s: dict(minimax_call(s, image=(0, grid(1, ROWS, COLUMNS) + TEXT)), pdd_step_index=s.seed % 2),
    ),
    "NucleusMoEImageTransformer2DModel": Entry(
        dict(
            _QWEN,
            num_attention_heads=6,
            num_key_value_heads=3,
            dense_moe_strategy="leave_first_block_dense",
            num_experts=4,
            moe_intermediate_dim=16,
            capacity_factors=2.0,
        ),
        lambda s: _qwen(s, (1, ROWS, COLUMNS)),
    ),
    "OmniGenTransformer2DModel": Entry(
        dict(
            num_layers=3,
            num_attention_heads=HEADS,
            num_key_value_heads=HEADS,
            hidden_size=WIDTH,
            intermediate_size=FF_DIM,
            pad_token_id=0,
            vocab_size=20,
            pos_embed_max_size=8,
            time_step_dim=16,
            rope_scaling=dict(short_factor=[1.0, 1.1, 1.2, 1.3], long_factor=[1.0, 2.0, 3.0, 4.0]),
        ),
        _omnigen,
    ),
    "OvisImageTransformer2DModel": Entry(
        dict(_FLUX, out_channels=CHANNELS), lambda s: _flux(s, s.fraction, txt_ids=grid(1, TEXT, 1)[:, [0, 1, 1]])
    ),
    "PixArtTransformer2DModel": Entry(
        dict(STACK, cross_attention_dim=WIDTH, caption_channels=TEXT_DIM, sample_size=16),
        lambda s: s.masked_call(
            s.image(), s.timestep.long(), added_cond_kwargs=dict(resolution=None, aspect_ratio=None)
        ),
    ),
    "PRXTransformer2DModel": Entry(
        dict(
            depth=3, num_heads=HEADS, hidden_size=WIDTH, in_channels=CHANNELS, context_in_dim=TEXT_DIM, axes_dim=[4, 4]
        ),
        lambda s: s.call(s.image(), s.fraction, attention_mask=s.mask().bool()),
    ),
    "QwenImageTransformer2DModel": Entry(_QWEN, lambda s: _qwen(s, [(1, ROWS, COLUMNS)])),
    "QwenImage21Transformer2DModel": Entry(dict(LATENT_STACK, context_in_dim=TEXT_DIM, axes_dims_rope=AXES), _qwen21),
    "SanaTransformer2DModel": Entry(
        dict(
            LATENT_STACK,
            num_cross_attention_heads=HEADS,
            cross_attention_head_dim=HEAD_DIM,
            cross_attention_dim=WIDTH,
            caption_channels=TEXT_DIM,
        ),
        lambda s: s.masked_call(s.image(patch=1)),
    ),
    "SD3Transformer2DModel": Entry(
        dict(
            LATENT_STACK,
            **_JOINT,
            pooled_projection_dim=POOLED_DIM,
            pos_embed_max_size=12,
            qk_norm="rms_norm",
            dual_attention_layers=(0,),
        ),
        lambda s: s.call(s.image(), pooled_projections=s.noise(POOLED_DIM)),
    ),
    # It pads each image and each caption to a multiple of 32, and masks only if those lengths differ.
    "ZImageTransformer2DModel": Entry(
        dict(_Z_IMAGE, n_kv_heads=6),
        lambda s: dict(
            x=list(s.image()[:, :, None]), t=s.fraction, cap_feats=[s.randn(TEXT, TEXT_DIM), s.randn(37, TEXT_DIM)]
        ),
    ),
}
