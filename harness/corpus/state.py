"""Faults in the state that training starts from."""

import functools

import torch
from torch import nn

from harness.corpus.case import case
from harness.corpus.loops import fit, next_token, own_loss
from harness.corpus.models import Decoder, Rotary, llama
from harness.corpus.samples import text_batches


@functools.cache
def pretrained():
    """The weights of a trained decoder. They are made before any job is captured."""
    return fit(Decoder(), text_batches(60, seed=7), next_token).state_dict()


@case("pytorch/torchtitan/pull/1371", tensor="inv_freq|rotary", rule="uninitialised")
def rotary_buffer_empty(faulty):
    """The rotary frequencies are in no checkpoint, and nothing computes them after to_empty."""
    with torch.device("meta"):
        model = Decoder()
    model.to_empty(device="cpu").load_state_dict(pretrained())
    for module in model.modules():
        if isinstance(module, Rotary):
            # Fresh pages hold zeros. Writing them makes the job repeatable.
            module.inv_freq.copy_(0 if faulty else module.frequencies())
    return fit(model, text_batches(), next_token)


@case("pytorch/torchtitan/issues/2252", tensor="lm_head|embed_tokens", rule="untied")
def tie_broken(faulty):
    """to_empty gives the tied embedding and head a tensor each, so they train apart."""
    with torch.device("meta"):
        model = llama(tie_word_embeddings=True)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    if not faulty:
        model.lm_head.weight = model.model.embed_tokens.weight
    for weight in model.parameters():
        nn.init.normal_(weight, *((0, 0.02) if weight.ndim > 1 else (1, 0)))
    return fit(model, text_batches(), own_loss)


@case("huggingface/transformers/issues/46620", rule="not_loaded", says="overwritten")
def initialised_after_loading(faulty):
    """The initialiser runs after the checkpoint is loaded, so training starts from random
    weights."""

    def initialise(module):
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data.normal_(0, 0.02)

    model = Decoder().apply(initialise)
    model.load_state_dict(pretrained())
    if faulty:
        model.apply(initialise)
    return fit(model, text_batches(), next_token)


@case("yangyiliu21/ntire2023_ITBdehaze/issues/8", rule="not_loaded", says="not loaded")
def strict_false(faulty):
    """The checkpoint's keys start with `module.`, and strict=False hides that none is loaded."""
    saved = {f"module.{key}": value for key, value in pretrained().items()}
    if not faulty:
        saved = {key.removeprefix("module."): value for key, value in saved.items()}
    model = Decoder()
    model.load_state_dict(saved, strict=False)
    return fit(model, text_batches(), next_token)
