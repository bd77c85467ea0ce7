"""A tensor as the library is told of it."""

from ctypes import c_uint64
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from rumor import _abi
from rumor._abi import Flag, Role
from rumor.errors import Error
from rumor.torch._shards import Rows, local, rows_of

# In the order of rumor_dtype.
DTYPES = [
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
]
# The model's file has one more.
FILE_DTYPES = [*DTYPES, torch.complex64]


@dataclass
class Entry:
    name: str
    tensor: torch.Tensor
    role: Role = Role.TRAINABLE
    flags: Flag = Flag.NONE
    group: int = 0
    # Its module says that its gradients will be sparse.
    is_sparse: bool = False

    @property
    def is_updated(self) -> bool:
        """By the optimizer that has the entry."""
        return self.role == Role.TRAINABLE and not self.flags & Flag.EXTERNAL

    @property
    def local(self) -> torch.Tensor:
        """The memory that the library has: of a DTensor, this rank's rows."""
        return local(self.tensor)

    @property
    def rows(self) -> Rows | None:
        return rows_of(self.tensor, f"'{self.name}'")

    def describe(self, dtypes: list[torch.dtype] = DTYPES, split_id: int = 1) -> _abi.Tensor:
        """`split_id` counts only if the tensor is split."""
        tensor, rows = self.local, self.rows
        if tensor.dtype not in dtypes or tensor.layout != torch.strided:
            raise Error(f"'{self.name}' is {tensor.dtype} {tensor.layout}, which Rumor cannot hold")
        numbers = c_uint64 * tensor.dim()
        return _abi.Tensor(
            dtype=dtypes.index(tensor.dtype),
            role=self.role,
            flags=self.flags,
            name=_abi.text(self.name),
            data=tensor.data_ptr(),
            shape=numbers(*tensor.shape),
            strides=None if tensor.is_contiguous() else numbers(*tensor.stride()),
            dims=tensor.dim(),
            split_id=split_id if rows else 0,
            first_row=rows.first if rows else 0,
            total_rows=rows.total if rows else 0,
            group=self.group,
        )


def grouped_entries(param_groups: list[dict[str, Any]]) -> list[Entry]:
    """An optimizer's parameters alone, for use outside a job."""
    return [
        Entry(f"param_groups[{group}][{index}]", parameter, group=group)
        for group, options in enumerate(param_groups)
        for index, parameter in enumerate(options["params"])
    ]


def refuse_thawed(name: str, _tensor: torch.Tensor | None = None) -> NoReturn:
    raise Error(
        f"'{name}' was frozen when joining and now has a gradient; to thaw it later, join first "
        "and freeze it afterwards"
    )


def form(tensor: torch.Tensor) -> str:
    order = "" if tensor.is_contiguous() else f" with strides {tensor.stride()}"
    return f"{tensor.dtype} {list(tensor.shape)}{order} on {tensor.device}"


def is_usable(tensor: torch.Tensor) -> bool:
    """Whether its elements are aligned, and fill their memory without gaps or overlaps."""
    if tensor.data_ptr() % tensor.element_size():
        return False
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def make_usable(tensors: list[torch.Tensor]) -> None:
    """Give new memory to those that need it, as weights that are mapped from a file may."""
    moved: dict[tuple[int, str], torch.Tensor] = {}
    for tensor in tensors:
        if tensor.layout == torch.strided and not is_usable(tensor):
            # Two that shared their memory go on sharing it.
            place = (tensor.data_ptr(), form(tensor))
            tensor.data = moved.setdefault(place, tensor.detach().clone())
