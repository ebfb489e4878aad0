"""An MPG model (input encoding, student and teacher), and its safetensors file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from mpg.atomic import replace_atomically
from mpg.errors import TrainingError
from mpg.method.inputs import Encoding
from mpg.method.ppf import PrototypeBank
from mpg.method.unet import Architecture, UNet

# The name in model files of each attribute of our modules. Torch's own names are stored unchanged.
STORED_NAMES = {
    "network": "network",
    "bank": "bank",
    "prototypes": "prototypes",
    "seen": "seen",
    "stem": "stem",
    "encoder": "encoder",
    "decoder": "decoder",
    "head": "head",
    "step": "step",
    "blocks": "blocks",
    "first": "first",
    "second": "second",
    "shortcut": "shortcut",
    "kernel": "kernel",
    "norm": "norm",
}
_CORRUPTION_ERRORS = (OSError, SafetensorError, LookupError, TypeError, ValueError, RuntimeError)


class PrototypeNetwork(nn.Module):
    """A U-Net together with its bank of class prototypes."""

    def __init__(self, architecture: Architecture, in_channels: int, class_count: int) -> None:
        super().__init__()
        self.network = UNet(architecture, in_channels, class_count)
        self.bank = PrototypeBank(class_count, architecture.planes[-1])


@dataclass(eq=False)
class Model:
    """An input encoding, a student network and, from stage 2 on, a frozen teacher network."""

    encoding: Encoding
    class_ids: list[int]  # of the network's outputs, in order
    student: PrototypeNetwork
    teacher: PrototypeNetwork | None = None

    @classmethod
    def create_untrained(
        cls, architecture: Architecture, encoding: Encoding, class_ids: list[int]
    ) -> Self:
        """Return a stage-1 model with randomly initialised weights."""
        student = PrototypeNetwork(architecture, encoding.channel_count, len(class_ids))
        return cls(encoding, class_ids, student)

    @property
    def architecture(self) -> Architecture:
        return self.student.network.architecture

    def to(self, device: torch.device) -> Self:
        """Move the networks to `device` in place, and return this model."""
        self._get_networks().to(device)
        return self

    def promote_student(self) -> None:
        """Start stage 2: freeze the student as the teacher, and create an untrained student."""
        self.teacher = self.student.eval().requires_grad_(False)
        student = PrototypeNetwork(
            self.architecture, self.encoding.channel_count, len(self.class_ids)
        )
        self.student = student.to(self.teacher.bank.seen.device)

    def create_warm_start(self, class_ids: list[int]) -> Self:
        """Return a stage-1 model with this student's weights, and outputs for `class_ids`.

        The output rows of new classes are randomly initialised.
        """
        model = self.create_untrained(self.architecture, self.encoding, class_ids)
        state = self.student.network.state_dict()
        initial_state = model.student.network.state_dict()
        for name in ("head.weight", "head.bias"):
            rows = dict(zip(class_ids, initial_state[name])) | dict(
                zip(self.class_ids, state[name])
            )
            state[name] = torch.stack([rows[class_id] for class_id in class_ids])
        model.student.network.load_state_dict(state)
        return model

    def sort_classes(self) -> None:
        """Reorder the networks' outputs and prototypes by ascending class id, in place."""
        order = torch.tensor(self.class_ids).argsort()
        for network in self._get_networks().values():
            for name, tensor in network.state_dict().items():
                if name.startswith(("network.head.", "bank.")):
                    tensor.copy_(tensor[order])
        self.class_ids = sorted(self.class_ids)

    def save(self, path: Path, extras: dict[str, Tensor] | None = None, note: str = "") -> None:
        """Write the model to `path` atomically.

        A checkpoint also stores its optimiser state in `extras`, and its progress in `note`.
        """
        state = self._get_networks().state_dict()
        tensors = {_get_stored_key(key): tensor for key, tensor in state.items()}
        for name, array in self.encoding.to_arrays().items():
            tensors[f"encoding.{name}"] = torch.tensor(array)
        tensors |= {f"extras.{name}": tensor for name, tensor in (extras or {}).items()}
        description = {"architecture": self.architecture.to_json(), "class_ids": self.class_ids}
        with replace_atomically(path) as temporary_path:
            tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            save_file(tensors, temporary_path, {"model": json.dumps(description), "note": note})

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the model in `path`. Raises `TrainingError` if the file is missing or damaged."""
        return cls.load_with_extras(path)[0]

    @classmethod
    def load_with_extras(cls, path: Path) -> tuple[Self, dict[str, Tensor], str]:
        """Like `load`, but also return the `extras` and `note` that were passed to `save`."""
        try:
            groups, metadata = _read_tensor_groups(path)
            description = json.loads(metadata["model"])
            encoding = Encoding.from_arrays(
                {name: tensor.numpy() for name, tensor in groups["encoding"].items()}
            )
            architecture = Architecture.from_json(description["architecture"])
            model = cls.create_untrained(architecture, encoding, description["class_ids"])
            if "teacher" in groups:
                model.promote_student()
            for role, network in model._get_networks().items():
                network.load_state_dict(
                    {key: groups[role][_get_stored_key(key)] for key in network.state_dict()}
                )
            return model, groups.get("extras", {}), metadata["note"]
        except _CORRUPTION_ERRORS as error:
            raise TrainingError(
                f"{path} is missing or damaged. Copy it again, or train from scratch."
            ) from error

    def _get_networks(self) -> nn.ModuleDict:
        """Return the student and the teacher, if there is one, under their names in model files."""
        networks = nn.ModuleDict({"student": self.student})
        if self.teacher is not None:
            networks["teacher"] = self.teacher
        return networks


def _read_tensor_groups(path: Path) -> tuple[dict[str, dict[str, Tensor]], dict[str, str]]:
    """Return a file's tensors, grouped by the first component of their keys, and its metadata."""
    groups: dict[str, dict[str, Tensor]] = {}
    with safe_open(path, "pt") as file:
        metadata, keys = file.metadata(), file.keys()
        for key in keys:
            group_name, _, tensor_name = key.partition(".")
            groups.setdefault(group_name, {})[tensor_name] = file.get_tensor(key).clone()
    return groups, metadata


def _get_stored_key(key: str) -> str:
    """Translate a `state_dict` key to its name in model files."""
    return ".".join(STORED_NAMES.get(attribute, attribute) for attribute in key.split("."))
