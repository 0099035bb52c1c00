"""What the keyword arguments of ``Dreamer.load`` ask to change in a saved agent."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.resolve import PARTS, size_settings, with_implied
from sb3_dreamer.config.settings import Settings
from sb3_dreamer.config.user_code import USER_CODE
from sb3_dreamer.errors import DreamerError

_CHECKED_BY_SHAPE_OR_UNUSED = "pad_classes", "weight_init", "head_output_scale", "actor_output_scale", *USER_CODE
# The policy's parts that no other part depends on, each with the settings that shape it alone.
_OPTIONAL_PARTS = {
    "explorer": ("exploration", "ensemble_size", "ensemble_layers", "ensemble_target"),
    "mask_head": ("action_masking",),
    "auxiliary_loss": ("auxiliary_loss_class", "auxiliary_loss_kwargs"),
}
_OPTIONAL = [name for names in _OPTIONAL_PARTS.values() for name in names]
NOT_OF_THE_WORLD_MODEL = [
    *_OPTIONAL,
    "watch_effort",
    "watch_deadline",
    "reward_formula",
    *(name for name in Architecture.names() if name.startswith(("actor_", "critic_"))),
]


class Changes(NamedTuple):
    """The arguments, sorted by how they take effect."""

    attributes: dict[str, Any]  # which SB3 sets
    architecture: dict[str, Any]  # which must already hold, but for the optional parts
    replay: dict[str, Any]

    @classmethod
    def read(cls, arguments: Mapping[str, Any]) -> Self:
        """Sort the arguments. Where the constructor's ``None`` means "from the preset", it means "from the file"."""
        from_file = {*Settings.names(), *PARTS, "size", "policy_kwargs", "replay_buffer_kwargs", "train_freq"}
        given = {name: value for name, value in arguments.items() if value is not None or name not in from_file}
        attributes = with_implied(given)
        architecture = {**size_settings(attributes.pop("size", None)), **attributes.pop("policy_kwargs", {})}
        architecture |= {name: part for name in PARTS if (part := attributes.pop(name, "auto")) != "auto"}
        replay = attributes.pop("replay_buffer_kwargs", {})
        return cls(attributes, architecture, replay)

    def other_parts(self, saved: Architecture) -> tuple[list[str], dict[str, Any]]:
        """Name the optional parts to add, drop or build anew, and give their settings. Refuse any other difference."""
        own = vars(saved)
        differing = {name: value for name, value in self.architecture.items() if not _is_alike(own.get(name), value)}
        for name in differing.keys() - _OPTIONAL:
            raise DreamerError(
                f"The saved networks have {name}={own.get(name)!r}, not {differing[name]!r}. Leave it out of load()."
            )
        if "auxiliary_loss_class" in differing:
            differing["auxiliary_loss_kwargs"] = self.architecture.get("auxiliary_loss_kwargs")
        return [part for part, names in _OPTIONAL_PARTS.items() if differing.keys() & names], differing


def _is_alike(saved: Any, given: Any) -> bool:
    """A class that was defined in a script is unpickled as a copy, and empty keywords are kept as ``None``."""
    names = [getattr(each, "__qualname__", each) for each in (saved, given)]
    return names[0] == names[1] or (saved is None and given == {})


def refuse_other_networks(
    path: object, saved: Mapping[str, Any], own: Architecture, ignored: Collection[str] = ()
) -> None:
    """Refuse the weights of networks that compute something else, even if their shapes are the same."""
    for name, value in vars(own).items():
        if name not in (*_CHECKED_BY_SHAPE_OR_UNUSED, *ignored) and saved.get(name) != value:
            raise DreamerError(
                f"{path} is for other networks: it has {name}={saved.get(name)!r}, and this agent has {value!r}. "
                "Nothing was changed. Open it with Dreamer.load, which builds the saved networks."
            )
