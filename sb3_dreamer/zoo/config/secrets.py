"""Keeping secrets out of all that is stored.

An entry holds only the way to a secret, such as ``os.environ['KEY']`` or ``$(open('key').read())``. That is evaluated
when the env, the wrapper or the callback is built, and what it gives is struck from errors.
"""

import os
import re
from typing import Any
from urllib.parse import quote

import rl_zoo3.utils

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.zoo.config.yaml_text import Placed
from sb3_dreamer.zoo.reporting import one_line

OWN_VARIABLES = "SB3_DREAMER_"  # the start of their names
_DEFERRED = re.compile(r"\$\((.+)\)|(os\.(?:environ|getenv)\b.+)", re.DOTALL)
_SECRET_NAME = re.compile(
    r"(api|access|private|licen[cs]e|auth)[_-]?key|(token|_auth|_pwd)$|secret|pass(w|phrase)|credential|authoriz", re.I
)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w+=-]{16,}")  # which tells sim_key: 8f3a... from obs_key: image
_SECRET_IN_URL = re.compile(r"://[^/]*:.*@|[?&]\w*(password|token|key)=", re.I)
_SHORTEST = 4  # anything shorter is struck out only where it stands as a value, or it would garble every message

known: set[str] = set()


def deferred(code: str) -> str:
    """Write Python as an entry holds it until it is needed."""
    return code if _DEFERRED.fullmatch(code) else f"$({code})"


def revealed(value: Any, are_secrets: bool = True) -> Any:
    """Evaluate all that is deferred in ``value``."""
    if isinstance(value, dict):
        return {key: revealed(item, are_secrets) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(revealed(item, are_secrets) for item in value)
    if not (isinstance(value, str) and (match := _DEFERRED.fullmatch(value))):
        return value
    if are_secrets:
        note_variables(value)
    try:
        result = eval(match[1] or match[2], dict(vars(rl_zoo3.utils)))
    except Exception as error:  # it is the user's code
        raise DreamerError(f"{value} is never stored, so it must be set for each command. {one_line(error)}") from error
    if are_secrets and (isinstance(result, str | bytes) or len(str(result)) >= _SHORTEST):
        known.add(result.decode(errors="replace") if isinstance(result, bytes) else str(result))
    return result


def note_variables(code: str) -> None:
    """Take the variables that ``code`` names for secrets. Its result may hold more, and its error may show them."""
    known.update(os.environ[word] for word in re.findall(r"['\"](\w+)['\"]", code) if word in os.environ)


def is_deferred(value: Any) -> bool:
    """Tell whether ``value`` is text for :func:`revealed`."""
    return isinstance(value, str) and bool(_DEFERRED.fullmatch(value))


def concealed(value: Any, name: str) -> Any:
    """Replace each secret that was written out by the environment variable that holds it, setting one if need be."""
    if isinstance(value, dict):
        mapping = Placed(value)
        mapping.update({key: concealed(item, f"{name}_{key}") for key, item in value.items()})
        return mapping
    if type(value) in (list, tuple):
        return type(value)(concealed(item, f"{name}{index}") for index, item in enumerate(value))
    if type(value) is int and value >= 1000 and _SECRET_NAME.search(name) and not name.lower().endswith("token"):
        return deferred(f"int({concealed(str(value), name)})")
    if not isinstance(value, str) or not value or is_deferred(value):
        return value
    holders = sorted(variable for variable, held in os.environ.items() if held == value)
    holders = [each for each in holders if _SECRET_NAME.search(each) or each.endswith("_KEY")]
    is_key = name.lower().endswith("key") and _RANDOM_TEXT.fullmatch(value)
    if not (holders or is_key or _SECRET_NAME.search(name) or _SECRET_IN_URL.search(value)):
        return value
    known.add(value)
    theirs = [variable for variable in holders if not variable.startswith(OWN_VARIABLES)]
    variable = theirs[0] if theirs else OWN_VARIABLES + re.sub(r"\W", "_", name).upper()
    os.environ[variable] = value
    return f"os.environ[{variable!r}]"


def scrubbed(text: str) -> str:
    """Strike out every secret that this process has met."""
    forms = {form for each in known for form in (each, each.strip(), repr(each)[1:-1], quote(each, safe="")) if form}
    for form in sorted(forms, key=len, reverse=True):
        pattern = re.escape(form) if len(form) >= _SHORTEST else rf"(?<=[:='\"]){re.escape(form)}(?![\w.:])"
        text = re.sub(pattern, "***", text)
    return text
