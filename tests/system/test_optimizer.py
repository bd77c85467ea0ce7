"""librumor's optimizer, through its C API, against torch.optim on random options and shapes."""

import ctypes as c
import json
import random

import pytest

from support.processes import BUILD, DEVICE

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KINDS = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adamax": torch.optim.Adamax,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
    "adadelta": torch.optim.Adadelta,
}


def fields(**types):
    return list(types.items())


U32, U64, POINTER = c.c_uint32, c.c_uint64, c.c_void_p


class Tensor(c.Structure):
    _fields_ = (
        fields(size=U32, dtype=U32, role=U32, flags=U32, name=c.c_char_p, data=POINTER)
        + fields(shape=c.POINTER(U64), strides=c.POINTER(U64), dims=U32, split_id=U32)
        + fields(first_row=U64, total_rows=U64, group=U32, reserved=U32)
    )


class Options(c.Structure):
    _fields_ = (
        fields(size=U32, tensor_count=U32, tensors=c.POINTER(Tensor), description=c.c_char_p)
        + fields(device=c.c_char_p, total_steps=U32, micro_batches=U32, threads=U32)
        + fields(split_tensors=U32, weights_untouched=U32, reserved=U32)
    )


class Hyperparameter(c.Structure):
    _fields_ = fields(name=c.c_char_p, value=c.c_double)


class Error(c.Structure):
    _fields_ = fields(code=c.c_int, message=c.c_char * 1020)


class Fused:
    """The C API over torch tensors."""

    def __init__(self, library, weights, description, groups=None):
        self.library = library
        self.handle = POINTER()
        tensors = [
            Tensor(
                size=c.sizeof(Tensor),
                dtype=DTYPES.index(weight.dtype),
                name=f"w{i}".encode(),
                data=weight.data_ptr(),
                shape=(U64 * weight.dim())(*weight.shape),
                dims=weight.dim(),
                group=groups[i] if groups else 0,
            )
            for i, weight in enumerate(weights)
        ]
        options = Options(
            size=c.sizeof(Options),
            tensor_count=len(tensors),
            tensors=(Tensor * len(tensors))(*tensors),
            description=json.dumps(description).encode(),
            device=DEVICE.encode(),
        )
        self.check("create", c.byref(options), c.byref(self.handle))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.library.rumor_optimizer_destroy(self.handle)

    def check(self, verb, *arguments):
        error = Error()
        status = getattr(self.library, f"rumor_optimizer_{verb}")(*arguments, c.byref(error))
        assert status == 0, error.message.decode()

    def step(self, gradients):
        addresses = [None if g is None else g.data_ptr() for g in gradients]
        self.check("bind", self.handle, None, (POINTER * len(addresses))(*addresses))
        self.check("step", self.handle, None)

    def tune(self, group, **values):
        changes = (Hyperparameter * len(values))(*((k.encode(), v) for k, v in values.items()))
        self.check("tune", self.handle, group, changes, c.c_size_t(len(values)))

    def slot(self, tensor, name, shape, dtype=torch.float32):
        values = torch.empty(shape, dtype=dtype)
        address, size = POINTER(values.data_ptr()), c.c_size_t(values.nbytes)
        self.check("read_slot", self.handle, tensor, name.encode(), address, size, None)
        return values


@pytest.fixture(scope="module")
def library():
    path = BUILD / "lib/librumor.so"
    if b"san_init" in path.read_bytes():
        pytest.skip("Python cannot load a library built with a sanitizer")
    if DEVICE != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return c.CDLL(str(path))


class Pair:
    """Random weights for Rumor, and copies in double precision for PyTorch."""

    def __init__(self, seed, dtypes=(torch.float32,)):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        shapes = [[self.random.randint(1, 19) for _ in range(dims)] for dims in range(4)]
        self.weights = [self.odd_tensor(shape, self.random.choice(dtypes)) for shape in shapes]
        self.copies = [weight.cpu().double().requires_grad_() for weight in self.weights]

    def odd_tensor(self, shape, dtype):
        """Random, and at any offset in its storage."""
        offset = self.random.randrange(4)
        storage = torch.randn(offset + torch.Size(shape).numel()).to(DEVICE, dtype)
        return storage[offset:].view(shape)

    def new_gradients(self):
        gradients = [
            self.odd_tensor(weight.shape, weight.dtype) if self.random.random() < 0.8 else None
            for weight in self.weights
        ]
        for copy, gradient in zip(self.copies, gradients, strict=True):
            copy.grad = None if gradient is None else gradient.cpu().double()
        return gradients

    def assert_alike(self, fused, state=None):
        for i, (weight, copy) in enumerate(zip(self.weights, self.copies, strict=True)):
            exact = weight.cpu()
            if weight.dtype != torch.float32:
                exact = fused.slot(i, "master", weight.shape)
                assert torch.equal(exact.to(weight.dtype), weight.cpu())
            torch.testing.assert_close(exact.double(), copy.detach(), rtol=1e-5, atol=1e-5)
            for name, want in (state or {}).get(copy, {}).items():
                dtype = torch.int64 if name == "step" else torch.float32
                got = fused.slot(i, name, want.shape, dtype)
                torch.testing.assert_close(got.double(), want.double(), rtol=1e-4, atol=1e-4)


def random_options(kind, rng):
    def flip():
        return rng.random() < 0.5

    adam = {"betas": (rng.uniform(0.1, 0.95), rng.uniform(0.5, 0.999))}
    eps = {"eps": 10 ** rng.uniform(-4, -2)}
    momentum = {"momentum": rng.uniform(0.1, 0.9)}
    own = {
        "sgd": rng.choice([{}, momentum | {"nesterov": True}, momentum | {"dampening": 0.3}]),
        "adam": adam | eps | {"amsgrad": flip()},
        "adamw": adam | eps | {"amsgrad": flip()},
        "adamax": adam | eps,
        "adagrad": eps | {"lr_decay": rng.random(), "initial_accumulator_value": flip() * 0.3},
        "rmsprop": eps
        | {"alpha": rng.uniform(0.7, 0.99), "centered": flip()}
        | (momentum if flip() else {}),
        "adadelta": eps | {"rho": rng.uniform(0.5, 0.99)},
    }[kind]
    return own | {"lr": rng.uniform(0.001, 0.05), "weight_decay": flip() * 0.1, "maximize": flip()}


@pytest.mark.parametrize("kind", KINDS)
def test_random_options_match_torch(library, kind):
    for seed in range(12):
        pair = Pair(seed, DTYPES)
        options = random_options(kind, pair.random)
        limit = pair.random.choice([0, 5])
        reference = KINDS[kind](pair.copies, **options)
        with Fused(library, pair.weights, {"kind": kind, "clipNorm": limit} | options) as fused:
            for _ in range(8):
                fused.step(pair.new_gradients())
                if limit:
                    torch.nn.utils.clip_grad_norm_(pair.copies, limit)
                reference.step()
            pair.assert_alike(fused, reference.state)


@pytest.mark.parametrize("kind", KINDS)
def test_defaults_are_torchs(library, kind):
    pair = Pair(0)
    reference = KINDS[kind](pair.copies)
    with Fused(library, pair.weights, {"kind": kind}) as fused:
        for _ in range(30):
            fused.step(pair.new_gradients())
            reference.step()
        pair.assert_alike(fused, reference.state)


def test_groups_follow_one_cycle(library):
    pair = Pair(1)
    groups = [{"params": pair.copies[:2], "weight_decay": 0}, {"params": pair.copies[2:]}]
    reference = torch.optim.AdamW(groups, weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.OneCycleLR(reference, [0.1, 0.03], total_steps=20)
    with Fused(library, pair.weights, {"kind": "adamw"}, groups=[0, 0, 1, 1]) as fused:
        for _ in range(19):
            for i, group in enumerate(reference.param_groups):
                fused.tune(
                    i, lr=group["lr"], beta1=group["betas"][0], weightDecay=group["weight_decay"]
                )
            fused.step(pair.new_gradients())
            reference.step()
            schedule.step()
        pair.assert_alike(fused, reference.state)


@pytest.mark.parametrize("cap", [0.5, 100])
def test_lamb_is_adamw_scaled_by_the_trust_ratio(library, cap):
    pair = Pair(2, DTYPES)
    pair.weights[1].zero_()
    pair.copies[1].data.zero_()
    adamw = torch.optim.AdamW(pair.copies, lr=1, weight_decay=0.1)
    description = {"kind": "lamb", "lr": 0.02, "weightDecay": 0.1, "normCap": cap}
    with Fused(library, pair.weights, description) as fused:
        for _ in range(8):
            fused.step(pair.new_gradients())
            before = [copy.detach().clone() for copy in pair.copies]
            adamw.step()
            for copy, weight in zip(pair.copies, before, strict=True):
                direction = weight - copy.detach()
                norms = float(weight.norm()), float(direction.norm())
                ratio = min(norms[0], cap) / norms[1] if all(norms) else 1
                copy.data = weight - 0.02 * ratio * direction
        pair.assert_alike(fused, adamw.state)
