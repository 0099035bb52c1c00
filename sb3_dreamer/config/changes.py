"""What the keyword arguments of ``Dreamer.load`` ask to change in a saved agent."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.resolve import PARTS, size_settings, with_one_schedule
from sb3_dreamer.config.settings import Settings
from sb3_dreamer.errors import DreamerError

_CHECKED_BY_SHAPE_OR_UNUSED = "pad_classes", "weight_init", "head_output_scale", "actor_output_scale"


class Changes(NamedTuple):
    """The arguments, sorted by how they take effect."""

    attributes: dict[str, Any]  # which SB3 sets
    architecture: dict[str, Any]  # which cannot change, and so must already hold
    replay: dict[str, Any]

    @classmethod
    def read(cls, arguments: Mapping[str, Any]) -> Self:
        """Sort the arguments. Where the constructor's ``None`` means "from the preset", it means "from the file"."""
        from_file = {*Settings.names(), *PARTS, "size", "policy_kwargs", "replay_buffer_kwargs", "train_freq"}
        given = {name: value for name, value in arguments.items() if value is not None or name not in from_file}
        attributes = with_one_schedule(given)
        architecture = {**size_settings(attributes.pop("size", None)), **attributes.pop("policy_kwargs", {})}
        architecture |= {name: part for name in PARTS if (part := attributes.pop(name, "auto")) != "auto"}
        replay = attributes.pop("replay_buffer_kwargs", {})
        return cls(attributes, architecture, replay)

    def check_networks(self, saved: Architecture) -> None:
        """Refuse arguments that describe other networks than the saved ones."""
        for name, value in self.architecture.items():
            if (found := vars(saved).get(name)) != value:
                raise DreamerError(f"The saved networks have {name}={found!r}, not {value!r}. Leave it out of load().")


def refuse_other_networks(path: object, saved: Mapping[str, Any], own: Architecture) -> None:
    """Refuse the weights of networks that compute something else, even if their shapes are the same."""
    for name, value in vars(own).items():
        if name not in _CHECKED_BY_SHAPE_OR_UNUSED and saved.get(name) != value:
            raise DreamerError(
                f"{path} is for other networks: it has {name}={saved.get(name)!r}, and this agent has {value!r}. "
                "Nothing was changed. Open it with Dreamer.load, which builds the saved networks."
            )
