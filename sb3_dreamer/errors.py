"""The package's errors, and the wording they share."""

import difflib
from collections.abc import Iterable

# The arguments and policy_kwargs of SB3's algorithms that Dreamer lacks, and what does their job here.
_ADVICE = {
    "net_arch": "Use width, actor_layers and critic_layers in policy_kwargs, or size",
    "activation_fn": "Use activation in policy_kwargs, such as 'relu'",
    "features_extractor_class features_extractor_kwargs": "Put it into policy_kwargs",
    "share_features_extractor": "Leave it out: the actor and the critic always share the world model",
    "optimizer_class optimizer_kwargs": "Use the arguments optimizer, adam_eps and weight_decay",
    "normalize_images": "Leave it out: uint8 images are always scaled, and any other Box is read as a vector",
    "use_sde sde_sample_freq use_sde_at_warmup use_expln full_std": "Use noise_span for smooth exploration",
    "log_std_init squash_output clip_mean": "Use actor_distribution in policy_kwargs",
    "ortho_init": "Use weight_init in policy_kwargs",
    "replay_buffer_class": "Leave it out: Dreamer needs its own replay of sequences. For HER, use goal_relabeling",
    "optimize_memory_usage": "Leave it out: observations are stored once. For more room, use replay_buffer_kwargs",
    "handle_timeout_termination": "Leave it out: a time limit never counts as a termination",
    "exploration_fraction exploration_initial_eps exploration_final_eps": "Give exploration_noise a schedule",
    "target_entropy": "Use ent_coef, a fixed weight",
    "n_steps": "Use horizon and gae_lambda for the returns, and train_freq for the length of a rollout",
    "n_epochs": "Use train_ratio",
    "policy_delay clip_range target_kl": "Use actor_learning_rate to slow the actor down",
    "vf_coef clip_range_vf": "Use critic_learning_rate",
    "normalize_advantage": "Use scale_returns",
    "n_critics n_quantiles top_quantiles_to_drop_per_net target_policy_noise target_noise_clip": (
        "Leave it out: there is one critic, which slow_critic and tau steady"
    ),
    "lstm_hidden_size n_lstm_layers": "Use recurrent_size in policy_kwargs",
}
_ADVICE_BY_NAME = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
_NAMES_OF_SETTINGS = {"gamma", "actor_layers", "store_latents"}  # one from each list that such a name is tried in

HOW_TO_RENDER = (
    "Pass that when you make the env. One of your own needs the argument, a render() that returns the picture, "
    "and 'rgb_array' in metadata['render_modes']."
)


class DreamerError(ValueError):
    """Input that Dreamer cannot work with. The message names the cause and the fix."""


class UnknownArgumentError(DreamerError, TypeError):
    """A misspelt keyword. Python's own error for one is a ``TypeError``, so this is one too."""


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> str:
    """Say that ``name`` is no valid ``kind``, with any choice that is near and, if they are few, all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower()[:200], by_lower_case, n=1, cutoff=0.66)
    nearest = nearest or [choice for choice in by_lower_case if len(str(name)) > 3 and str(name).lower() in choice][:1]
    message = f"Unknown {kind} {name!r}."
    if str(name) in _ADVICE_BY_NAME and _NAMES_OF_SETTINGS & by_lower_case.keys():
        return f"{message} {_ADVICE_BY_NAME[str(name)]}."
    if nearest:
        message += f" Did you mean {by_lower_case[nearest[0]]!r}?"
    if len(nearest) < len(by_lower_case) <= (30 if nearest else 80):
        message += f" Choose from: {', '.join(by_lower_case.values())}."
    return message


def refuse_unknown_arguments(kind: str, given: Iterable[str], valid: Iterable[str]) -> None:
    """Raise for the first of the ``given`` keywords that is not ``valid``."""
    choices = list(valid)
    for name in given:
        if name not in choices:
            raise UnknownArgumentError(unknown_name(kind, name, choices))
