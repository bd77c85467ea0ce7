"""A script's own loader, dealt out among simulated workers through heals, resizes and resumes."""

import ctypes
import itertools
import random

import pytest

from support import binding

binding.require()
torch = pytest.importorskip("torch")
rt = pytest.importorskip("rumor.torch")
scripts = pytest.importorskip("torch_loop_workers")
internals = {
    name: pytest.importorskip(f"rumor.torch.{name}")
    for name in ("_kept", "_packing", "_streams", "_tracks", "batches")
}
data = torch.utils.data

SAMPLES = 50
NUMBERS = range(SAMPLES)


class Drawing(data.Sampler):
    """From Python's global generator, which differs between workers."""

    def __iter__(self):
        return iter(random.sample(NUMBERS, SAMPLES))


class Buckets:
    """Its passes have different numbers of batches, and follow from a generator of its own."""

    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        left = self.random.sample(NUMBERS, SAMPLES)
        while left:
            yield [left.pop() for _ in range(min(self.random.randint(1, 6), len(left)))]


def stateful(*arguments, **options):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(*arguments, **options)


def generate(files):
    for file in files:
        yield from ({"x": number} for number in NUMBERS[file::5])


def hugging_face(from_table):
    datasets = pytest.importorskip("datasets")
    if from_table:
        stream = datasets.Dataset.from_dict({"x": NUMBERS}).to_iterable_dataset(5)
    else:
        stream = datasets.IterableDataset.from_generator(
            generate, gen_kwargs={"files": [*range(5)]}
        )
    stream = stream.shuffle(seed=1, buffer_size=16)
    stream = (
        stream.with_format("torch") if from_table else stream.map(dict, batched=True, batch_size=7)
    )
    return data.DataLoader(stream, 4, collate_fn=lambda rows: [row["x"] for row in rows])


LOADERS = {
    "in order": lambda _: data.DataLoader(NUMBERS, 4, collate_fn=list),
    "shuffled": lambda _: data.DataLoader(NUMBERS, 4, shuffle=True),
    "distributed": lambda rank: data.DataLoader(
        NUMBERS, 4, sampler=data.DistributedSampler(NUMBERS, 99, rank)
    ),
    "subset": lambda _: data.DataLoader(NUMBERS, 4, sampler=data.SubsetRandomSampler(NUMBERS)),
    "own sampler": lambda _: data.DataLoader(NUMBERS, 4, sampler=Drawing()),
    "own batches": lambda _: data.DataLoader(NUMBERS, batch_sampler=Buckets()),
    "stateful, shuffled": lambda _: stateful(NUMBERS, 4, shuffle=True),
    "list": lambda _: list(torch.arange(SAMPLES).split(4)),
    "stream": lambda _: data.DataLoader(scripts.Counting(NUMBERS), 4),
    "resumable stream": lambda _: data.DataLoader(scripts.Resumable(NUMBERS), 4),
    "stateful stream": lambda _: stateful(scripts.Resumable(NUMBERS), 4),
    "datasets, generated": lambda _: hugging_face(False),
    "datasets, tables": lambda _: hugging_face(True),
}


class Job:
    def __init__(self, make_loader, replicas=1, shards=1, count=1, sharded=False):
        self.make_loader, self.sharded = make_loader, sharded
        self.step = self.batches = 0
        self.start(replicas, shards, count, None)

    def start(self, replicas, shards, count, state, kept=None):
        self.replicas, self.shards, self.count = replicas, shards, count
        self.kept = kept or internals["_kept"].Kept()
        self.readers = [Reader(self, i, state, True) for i in range(replicas * shards)]

    def resume(self, replicas=1, shards=1, count=1, kept=None):
        self.start(replicas, shards, count, self.readers[0].save(), kept)

    def resize(self, replicas):
        self.replicas, state = replicas, self.readers[0].save()
        del self.readers[replicas * self.shards :]
        for index in range(len(self.readers), replicas * self.shards):
            self.readers.append(Reader(self, index, state, False))

    def look(self):
        batches = [batch for reader in self.readers for batch in reader.shard.take()]
        assert len({reader.shard.place for reader in self.readers}) == 1
        return [[int(number) for number in batch] for batch in batches]

    def skip(self, steps):
        self.step += steps
        self.batches += steps * self.replicas

    def read(self, steps):
        batches = []
        for _ in range(steps):
            batches += self.look()
            self.skip(1)
        return batches


class Reader:
    def __init__(self, job, index, state, is_resume):
        tracks, batches = internals["_tracks"], internals["batches"]
        self.job, self.order = job, batches.Order(0)
        self.load(state, is_resume)

        def position():
            replica, shard = divmod(index, job.shards)
            return batches.Position(job.step, job.batches, replica, job.replicas, shard, job.shards)

        context = tracks.Context(self.order, job.kept, position, lambda: job.step, lambda: False)
        options = tracks.Options("train", job.count, job.sharded, 0, 0)
        self.loader = job.make_loader(index)
        self.shard = rt.Shard(context, options, self.loader, True, lambda load: load())

    def save(self):
        return bytes(internals["_packing"].pack(self.order.state_dict()))

    def load(self, state, is_resume):
        if state:
            address = ctypes.cast(state, ctypes.c_void_p).value
            self.order.load_state_dict(internals["_packing"].unpack(address, len(state)), is_resume)
        self.order.settle(self.job.step, self.job.batches)


def flat(batches):
    return [number for batch in batches for number in batch]


@pytest.mark.parametrize("kind", LOADERS)
def test_through_any_faults_the_job_reads_what_one_worker_would(kind, monkeypatch):
    alone = Job(LOADERS[kind]).read(200)
    passes = [flat(alone)[first : first + SAMPLES] for first in range(0, 500, SAMPLES)]
    assert all(sorted(each) == list(NUMBERS) for each in passes)
    is_shuffled = not any(word in kind for word in ("order", "list", "stream"))
    assert len(set(map(tuple, passes))) == (10 if is_shuffled else 1)

    for seed in range(3):
        monkeypatch.setattr(internals["_streams"], "_MARK_SPACING", (0, 0, 1e9)[seed])
        chance = random.Random(seed)
        job, read = Job(LOADERS[kind], replicas=2), 0
        while read < 160:
            fault = chance.choice(["none", "repeat", "jump", "heal", "away", "resize", "resume"])
            victim, state = chance.randrange(len(job.readers)), chance.choice(job.readers).save()
            if fault == "repeat":
                job.look()
            elif fault == "jump":
                job.skip(1)
                read += len(job.readers) * job.count
            elif fault == "heal":
                job.readers[victim] = Reader(job, victim, state, False)
            elif fault == "away":
                job.readers[victim].load(state, False)
            elif fault == "resize":
                job.resize(chance.randint(1, 3))
            elif fault == "resume":
                job.resume(chance.randint(1, 3), chance.randint(1, 2), chance.randint(1, 2))
            batches = job.read(1)
            assert batches == alone[read : read + len(batches)], (seed, fault)
            read += len(batches)


@pytest.mark.parametrize("shuffle", [False, True])
def test_with_another_batch_size_a_resume_goes_on_from_the_next_sample(shuffle):
    job = Job(lambda _: data.DataLoader(NUMBERS, 4, shuffle=shuffle), replicas=2)
    read = job.read(8)
    job.make_loader = lambda _: data.DataLoader(NUMBERS, 7, shuffle=shuffle)
    job.resume(replicas=3)
    read += job.read(5)
    assert flat(read) == flat(Job(job.make_loader).read(30))[: len(flat(read))]


def test_with_another_batch_size_a_stream_repeats_nothing(monkeypatch):
    monkeypatch.setattr(internals["_streams"], "_MARK_SPACING", 0)
    job = Job(lambda _: data.DataLoader(scripts.Resumable(range(10**6)), 4), replicas=2)
    assert job.read(100)[-1][-1] == 799
    job.make_loader = lambda _: data.DataLoader(scripts.Resumable(range(10**6)), 7)
    job.resume()
    assert 800 <= job.read(1)[0][0] < 807
    assert job.readers[0].loader.dataset.read <= 21


@pytest.mark.parametrize("dataset", [NUMBERS, scripts.Resumable(NUMBERS)], ids=["map", "stream"])
def test_a_loader_with_processes_goes_on_where_it_was(dataset):
    def make(_):
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        return data.DataLoader(dataset, 5, drop_last=True, **options)

    job = Job(make)
    read = job.read(3)
    job.resume()
    assert sorted(flat(read + job.read(7))) == list(NUMBERS)


class Dividing(data.DistributedSampler):
    """Rumor cannot tell what it does with its rank."""


@pytest.mark.parametrize("kind", ["sampler", "said", "noticed", "stream", "whole stream"])
def test_one_workers_job_resumes_on_several_that_divide_the_data(kind):
    def make(rank, ranks):
        numbers = range(40)
        if kind == "sampler":
            return data.DataLoader(numbers, 2, sampler=Dividing(numbers, ranks, rank, False))
        part = numbers if kind == "whole stream" else numbers[rank::ranks]
        return data.DataLoader(part if kind in ("said", "noticed") else scripts.Resumable(part), 2)

    job = Job(lambda rank: make(rank, 1), sharded=None)
    job.read(4)
    job.make_loader, job.sharded = lambda rank: make(rank, 2), kind == "said" or None
    job.resume(replicas=2)
    first = 0 if kind == "stream" else 8
    assert sorted(flat(job.read(5))) == list(range(first, first + 20))


class Augmented:
    """Labels, beside noise that is each rank's own."""

    def __init__(self, labels, rank):
        self.labels, self.noise = labels, torch.Generator().manual_seed(rank)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.labels[index], torch.rand(3, generator=self.noise)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("divides", [False, True])
def test_a_pass_has_every_sample_once_whether_or_not_the_script_divides_them(divides, shuffle):
    def make(rank):
        samples = Augmented(range(rank, 48, 3) if divides else range(48), rank)
        return data.DataLoader(samples, 4, shuffle)

    job = Job(make, replicas=3, sharded=None)
    read = []
    for step in range(4):
        if step == 1:
            job.resume(replicas=3)
        if step == 2:
            job.readers[2] = Reader(job, 2, job.readers[0].save(), False)
        read += [int(label) for each in job.readers for label in each.shard.take()[0][0]]
        job.skip(1)
    assert sorted(read) == list(range(48))


def test_a_script_that_no_longer_divides_its_data_set_is_dealt_batches():
    job = Job(lambda rank: data.DataLoader(range(rank, 40, 2), 2), replicas=2, sharded=None)
    assert sorted(flat(job.read(2))) == list(range(8))
    job.make_loader = lambda _: data.DataLoader(range(40), 2)
    job.resume(replicas=2, kept=job.kept)
    assert sorted(flat(job.read(2))) == list(range(8, 16))


class OwnBatch:
    def __init__(self, numbers):
        self.numbers, self.itself = torch.tensor(numbers), self

    def __iter__(self):
        return iter(self.numbers)


def test_a_divided_stream_is_noticed_by_batches_of_any_class():
    def make(rank):
        return data.DataLoader(scripts.Counting(NUMBERS[rank::2]), 2, collate_fn=OwnBatch)

    assert sorted(flat(Job(make, replicas=2, sharded=None).read(3))) == list(range(12))


def test_a_loaders_processes_draw_other_numbers_each_time_that_it_starts():
    loader = data.DataLoader(
        NUMBERS, num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: torch.rand(4)
    )
    with rt.join(*scripts.make()) as run:
        drawn = [batch for total in (1, 2, 3) for _, batch in run.steps(total, loader)]
    assert len({tuple(batch.tolist()) for batch in drawn}) == 3


def test_a_run_counts_passes_and_gives_each_loader_its_own_start():
    model, optimizer = scripts.make()
    with rt.join(model, optimizer) as run:
        shard = run.shard(data.DataLoader(range(10), 2), micro_batches=2, skip=1)
        assert (shard.steps_per_pass, shard.steps_for(2)) == (3, 5)
        seen = [(flat(batches), shard.place) for _, batches in run.steps(3, shard)]
        assert seen == [([2, 3, 4, 5], (0, 0)), ([6, 7, 8, 9], (0, 1)), ([0, 1, 2, 3], (1, 0))]
        both = {"a": data.DataLoader(range(3), None), "b": data.DataLoader(range(2), None)}
        seen = [tuple(batch.values()) for _, batch in run.steps(6, both)]
        assert seen == [(0, 0), (1, 1), (2, 0)]
        with pytest.raises(ValueError, match="ran out after 2 batches"):
            list(run.steps(None, itertools.islice(NUMBERS, 2)))
        with pytest.raises(ValueError, match="has no batches"):
            run.shard(data.DataLoader(range(3), 4, drop_last=True))
