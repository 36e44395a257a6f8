"""flux-mini's text encoders: a CLIP that learns to name a scene's attributes, and a T5 that stays random."""

import itertools
import string
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from scenes import COLOURS, PROMPTS, SHAPES, Scene, pick
from tokenizers import pre_tokenizers
from torch import Tensor

WIDTH = 32
WORDS = sorted({word for prompt in PROMPTS for word in prompt.split()})


def clip_tokenizer() -> Any:
    """A token for each word of the scenes. Other words fall into bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<|startoftext|>", "<|endoftext|>", *alphabet, *(f"{byte}</w>" for byte in alphabet)]
    merges: list[tuple[str, str]] = []
    for word in WORDS:
        while True:
            vocabulary = dict(zip(tokens, itertools.count()))
            tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=list(merges), model_max_length=77)
            if len(pieces := tokenizer.tokenize(word)) == 1:
                break
            merges.append((pieces[0], pieces[1]))
            tokens += [merged] if (merged := pieces[0] + pieces[1]) not in tokens else []
    return tokenizer


def t5_tokenizer() -> Any:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    vocabulary = [(piece, -1.0) for piece in pieces + [f"▁{word}" for word in WORDS]]
    return transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0, model_max_length=512)


def random_t5(tokenizer: Any) -> Any:
    sizes = dict(num_layers=1, d_model=WIDTH, num_heads=4, d_kv=8, d_ff=2 * WIDTH, vocab_size=len(tokenizer))
    return transformers.T5EncoderModel(transformers.T5Config(feed_forward_proj="gated-gelu", **sizes)).eval()


def trained_clip(tokenizer: Any, steps: int) -> Any:
    sizes = dict(num_hidden_layers=2, hidden_size=WIDTH, intermediate_size=4 * WIDTH, num_attention_heads=4)
    marks = dict(bos_token_id=0, eos_token_id=1, pad_token_id=1)
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=len(tokenizer), **sizes, **marks))
    ids = tokenizer(PROMPTS, padding=True, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(clip.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, cycle_momentum=False)
    for _ in range(steps):
        indices, scenes = pick(64)
        loss = F.mse_loss(clip(ids[indices]).pooler_output, torch.stack([_code(scene) for scene in scenes]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    print(f"CLIP: loss {loss.item():.5f}", flush=True)
    return clip.eval()


def _code(scene: Scene) -> Tensor:
    """A spike for each attribute."""
    colours, code = list(COLOURS), torch.zeros(WIDTH)
    code[colours.index(scene.colour)] = 3
    code[len(colours) + colours.index(scene.background)] = 3
    code[2 * len(colours) + SHAPES.index(scene.shape)] = 3
    return code
