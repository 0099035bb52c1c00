"""The ``policy_kwargs`` that hold the user's classes and their arguments, and so are no plain values."""

from collections import UserDict
from collections.abc import Mapping
from typing import Annotated, Any

from torch import nn

from sb3_dreamer.errors import DreamerError

USER_CODE = "features_extractor_class", "features_extractor_kwargs", "auxiliary_loss_class", "auxiliary_loss_kwargs"


class _ModuleClassOrNone:
    def check(self, name: str, value: Any) -> Any:
        if value is not None and not (isinstance(value, type) and issubclass(value, nn.Module)):
            raise DreamerError(
                f"{name} must be a subclass of torch.nn.Module, not {value!r:.100}. Give the class itself, and its "
                f"arguments as {name.replace('_class', '_kwargs')}."
            )
        return value


class _KeywordsOrNone:
    def check(self, name: str, value: Any) -> dict[str, Any] | None:
        if value is not None and not isinstance(value, Mapping):
            raise DreamerError(f"{name} must be a dict, not {value!r:.100}.")
        return dict(value) if value else None


ModuleClass = Annotated[type[nn.Module] | None, _ModuleClassOrNone()]
Keywords = Annotated[dict[str, Any] | None, _KeywordsOrNone()]


def without_user_code(policy_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Give settings that are all JSON, so that a file can be checked and upgraded before anything is unpickled."""
    return {name: None if name in USER_CODE else value for name, value in policy_kwargs.items()}


def user_code_of(policy_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Give the rest, in a form that SB3 pickles. It would save a plain dict as JSON, and make lists of its tuples."""
    given = {name: value for name in USER_CODE if (value := policy_kwargs.get(name)) is not None}
    return {name: UserDict(value) if isinstance(value, dict) else value for name, value in given.items()}
