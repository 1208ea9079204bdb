"""Faults in what the loader gives."""

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    get_worker_info,
)

from harness.corpus.case import case
from harness.corpus.loops import epochs, fit, next_token
from harness.corpus.models import Decoder, mlp
from harness.corpus.samples import BATCH, collate, loader, point_batches, points, seeded, sentences

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


@case("pytorch/pytorch/issues/5059", step=range(2), rule="bad_loader", says="workers")
def worker_seed(faulty):
    """The loader's workers inherit one NumPy generator, so they draw the same random crops."""

    class Crops(Dataset):
        text, generator = torch.cat(sentences(500)), np.random.default_rng(0)

        def __len__(self):
            return 128

        def __getitem__(self, index):
            start = self.generator.integers(len(self.text) - 16)
            return self.text[start : start + 16]

    def reseed(worker):
        get_worker_info().dataset.generator = np.random.default_rng(torch.initial_seed())

    start = None if faulty else reseed
    batches = DataLoader(Crops(), 8, collate_fn=collate, worker_init_fn=start, **WORKERS)
    return fit(Decoder(), batches, next_token)


@case(
    "Lightning-AI/pytorch-lightning/issues/20412", step=6, rule="replayed_data", says="same order"
)
def same_augmentation_each_epoch(faulty):
    """The workers get the same seeds in every epoch, so each epoch repeats the augmentations."""
    clean = points(6 * BATCH)

    class Noisy(Dataset):
        def __len__(self):
            return len(clean)

        def __getitem__(self, index):
            x, y = clean[index]
            return x + 0.3 * torch.randn_like(x), y

    start = torch.manual_seed if faulty else None
    return fit(mlp(), epochs(DataLoader(Noisy(), BATCH, worker_init_fn=start, **WORKERS), 3))


@case("huggingface/accelerate/issues/4199", world_size=2, rule="bad_loader", says="twice")
def sharded_twice(faulty):
    """A loader that is already split between ranks is split again, so half the data is
    never seen."""
    from accelerate.data_loader import BatchSamplerShard

    data = points(48 * BATCH)
    sampler = DistributedSampler(data) if faulty else RandomSampler(data, generator=seeded(0))
    shard = BatchSamplerShard(BatchSampler(sampler, BATCH, False), 2, dist.get_rank())
    return fit(DistributedDataParallel(mlp()), DataLoader(data, batch_sampler=shard))


class Stream(IterableDataset):
    """Every `readers`-th sample, from the one at `start`."""

    def __init__(self, count, start=0, readers=1):
        self.data, self.start, self.readers = points(count), start, readers

    def __iter__(self):
        return (self.data[i] for i in range(self.start, len(self.data), self.readers))


@case("huggingface/datasets/issues/5360", world_size=2, ranks=(0, 1), rule="duplicate_data")
def stream_on_every_rank(faulty):
    """An iterable data set is not split by rank, so all ranks train on the same batches."""
    stream = Stream(24 * BATCH) if faulty else Stream(24 * BATCH, dist.get_rank(), 2)
    return fit(DistributedDataParallel(mlp()), DataLoader(stream, BATCH))


@case(
    "Lightning-AI/pytorch-lightning/issues/224",
    world_size=2,
    step=6,
    rule="bad_loader",
    says="set_epoch",
)
def no_set_epoch(faulty):
    """set_epoch is never called on the DistributedSampler, so every epoch has the same order."""
    batches = point_batches(6)

    def all_epochs():
        for epoch in range(3):
            if not faulty:
                batches.sampler.set_epoch(epoch)
            yield from batches

    return fit(DistributedDataParallel(mlp()), all_epochs())


@case("huggingface/datasets/issues/3423", step=range(2), rule="bad_loader", says="workers")
def stream_in_every_worker(faulty):
    """An iterable data set is not split by worker, so each batch comes once from every worker."""

    def split(worker):
        stream = get_worker_info().dataset
        stream.start, stream.readers = worker, 2

    start = None if faulty else split
    return fit(mlp(), DataLoader(Stream(12 * BATCH), BATCH, worker_init_fn=start, **WORKERS))


@case("huggingface/transformers/issues/34204", rule="bad_loader", says="1 sample each")
def processor_keeps_one_sample(faulty):
    """The processor takes a batch for one sample's images, so the model sees one sample a batch."""

    def processor(rows):
        images = [image for image, _ in rows]
        nested = [images] if faulty else [[image] for image in images]
        pairs = list(zip(nested, rows, strict=False))
        return torch.stack([own[0] for own, _ in pairs]), torch.stack([row[1] for _, row in pairs])

    return fit(mlp(), loader(points(16 * BATCH), collate_fn=processor))
