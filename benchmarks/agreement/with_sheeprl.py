"""One call of SheepRL's own ``train``, with its own default depths and coefficients."""

import math
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import hydra
import numpy as np
import torch
from lightning.fabric import Fabric
from omegaconf import OmegaConf
from sheeprl.algos.dreamer_v1 import dreamer_v1
from sheeprl.algos.dreamer_v2 import dreamer_v2
from sheeprl.algos.dreamer_v3_5 import dreamer_v3_5
from sheeprl.utils.utils import dotdict
from torch import Tensor, nn
from torch.distributions import Normal

from benchmarks.agreement import cases
from benchmarks.agreement.cases import ACTIONS, RECURRENT, ROWS, SEQUENCES, WIDTH, Case, Tensors
from benchmarks.agreement.translation import Draws, Translation, transposed

# Its dreamer_v3 is the 2023 recipe, and dreamer_v3_5 the authors' current one.
ALGORITHMS = {1: dreamer_v1, 2: dreamer_v2, 3: dreamer_v3_5}


class Log(dict):
    """Stands where SheepRL expects its aggregator of metrics."""

    disabled = False

    def __bool__(self) -> bool:
        return True

    def update(self, name: str, value: Tensor) -> None:
        """Keep a metric."""
        self[name] = value


def configure(case: Case) -> Any:
    """Compose SheepRL's configuration: our sizes, the continue head on, and gradients not clipped."""
    model = {
        "stochastic_size": cases.VARIABLES,
        "recurrent_model.recurrent_state_size": RECURRENT,
        "encoder.cnn_channels_multiplier": case.conv_depth,
        "observation_model.cnn_channels_multiplier": case.conv_depth,
        "transition_model.hidden_size": WIDTH,
        "representation_model.hidden_size": WIDTH,
    }
    algo = {"dense_units": WIDTH, "per_rank_batch_size": SEQUENCES, "per_rank_sequence_length": ROWS}
    for kind, key in (("cnn", "image"), ("mlp", "vector")):
        algo |= {f"{kind}_keys.{part}": f"[{key * (key in case.observes)}]" for part in ("encoder", "decoder")}
    if case.version > 1:
        model["discrete_size"] = cases.CLASSES
    if case.version == 3:
        model["recurrent_model.hidden_size"] = WIDTH
    else:
        model["use_continues"] = True
        algo |= {f"{part}.clip_gradients": 0 for part in ("world_model", "actor", "critic")}
    algo |= {f"world_model.{name}": value for name, value in model.items()}
    experiment = ALGORITHMS[case.version].__name__.rpartition(".")[2]
    overrides = [f"exp={experiment}", "env=dummy", "env.num_envs=1", *(f"algo.{k}={v}" for k, v in algo.items())]
    with hydra.initialize_config_module("sheeprl.configs", version_base="1.3"):
        return dotdict(OmegaConf.to_container(hydra.compose("config", overrides), resolve=True))


def cell_weights(case: Case, ours: Translation) -> list[Tensor]:
    """List the recurrent cell's parameters in SheepRL's order."""
    if case.version == 1:
        return [*ours.layers("cell.input", ours.z), *ours.gru()]
    if case.version == 2:
        recurrent_first = torch.arange(WIDTH + RECURRENT).roll(RECURRENT)
        return [
            *ours.layers("cell.input", ours.z),
            *ours.layers("cell.gates", recurrent_first),
            *ours.layers("cell.norm"),
        ]
    [own], (shared, bias), (gates, gate_bias) = (ours.layers(f"cell.{name}") for name in ("own", "shared", "gates"))
    return [
        *ours.layers("cell.recurrent_input"),
        *ours.layers("cell.stochastic_input", ours.z),
        *ours.layers("cell.action_input"),
        *(torch.cat([own, shared.unflatten(0, (len(own), -1))], -1).mT, bias, *ours.layers("cell.activation")),
        *(gates.mT, gate_bias.flatten()),
    ]


def image_decoder_weights(case: Case, ours: Translation) -> list[Tensor]:
    """List the image decoder's parameters in SheepRL's order."""
    if case.version < 3:
        return ours.layers("decoder.convs", ours.features)
    channels = 4 * case.conv_depth
    weight, bias = ours.layers("decoder.convs.image0.0.from_recurrent")
    in_block = transposed(16, channels // len(weight))
    from_stochastic = ours.layers("decoder.convs.image0.0.from_stochastic", ours.z, transposed(16, channels))
    stem = [weight[:, in_block].mT, bias[:, in_block].flatten(), *from_stochastic]
    return stem + ours.layers("decoder.convs")[len(stem) :]


def fill(case: Case, ours: Translation, model: nn.Module, actor: nn.Module, *critics: nn.Module) -> None:
    """Give SheepRL's networks our weights."""
    ours.fill(model.encoder, ours.layers("encoder.convs") + ours.layers("encoder.mlp"))
    ours.fill(model.rssm.recurrent_model, cell_weights(case, ours))
    ours.fill(model.rssm.representation_model, ours.posterior())
    ours.fill(model.rssm.transition_model, ours.layers("prior_net", outputs=ours.z_parameters))
    images = image_decoder_weights(case, ours) if "image" in case.observes else []
    ours.fill(model.observation_model, images + ours.layers("decoder.mlp", ours.features))
    heads = [model.reward_model, model.continue_model, actor, *critics]
    for head, name in zip(heads, ["reward_head", "continue_head", "actor", "critic", "slow_critic"], strict=False):
        ours.fill(head, ours.layers(name, ours.features))


def as_their_batch(case: Case, rows: Tensors) -> Tensors:
    """Lay the rows out as SheepRL's replay does."""
    flags = {"is_first": rows["is_first"], "terminated": rows["is_terminal"], "rewards": rows["reward"]}
    flags["truncated"] = rows["is_last"] & ~rows["is_terminal"]
    data = {name: value.float().unsqueeze(-1) for name, value in flags.items()}
    data |= {"image": rows["image"].movedim(-1, -3).float(), "vector": rows["vector"], "actions": rows["action"]}
    if case.version == 3:
        # A row of context comes first, and each row holds the action taken after it.
        data = {name: torch.cat([value[:1], value]) for name, value in data.items()}
        data["actions"] = data["actions"].roll(-1, 0)
        data |= {"deter": rows["context_recurrent"][None], "stoch": rows["context_classes"][None]}
    return data


def update(case: Case, ours: Translation, rows: Tensors) -> Tensors:
    """Give the noise, losses and gradients of one update, under our names."""
    cfg, fabric, algorithm = configure(case), Fabric(accelerator="cpu", devices=1), ALGORITHMS[case.version]
    torch.distributions.Distribution.set_default_validate_args(cfg.distribution.validate_args)
    space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (3, 64, 64), np.uint8), vector=gym.spaces.Box(-9, 9, (cases.SENSORS,))
    )
    *networks, _ = algorithm.build_agent(fabric, (ACTIONS,), not case.discrete, cfg, space)
    fill(case, ours, *networks)
    data, log, gradients = as_their_batch(case, rows), Log(), {}

    def recorder(*modules: nn.Module) -> Any:
        """Make an optimiser that notes the gradients, and moves nothing."""
        parameters = [parameter for module in modules for parameter in module.parameters()]
        optimizer = torch.optim.SGD(parameters, lr=0)
        optimizer.register_step_pre_hook(lambda *_: gradients.update({p: p.grad for p in parameters}))
        return fabric.setup_optimizers(optimizer)

    # V1 and V2 report negative log-likelihoods, which hold a constant that squared errors do not.
    log_prob, constant = Normal.log_prob, 0.5 * math.log(2 * math.pi) * (case.version < 3)
    with patch.object(Normal, "log_prob", lambda self, x: log_prob(self, x) + constant), Draws() as draws:
        if case.version == 3:
            moments = dreamer_v3_5.Moments()
            moments.low, moments.high = torch.tensor(cases.RETURN_RANGE)
            algorithm.train(fabric, cfg, *networks, recorder(*networks[:3]), moments, data, log, (ACTIONS,))
        else:
            actions = [(ACTIONS,)] * (case.version == 2)
            algorithm.train(fabric, *networks, *map(recorder, networks[:3]), data, log, cfg, *actions)

    losses = {
        "reconstruction_loss": log["Loss/observation_loss"]
        * (1 if case.version == 3 else 2),  # we log it without the half
        "reward_loss": log["Loss/reward_loss"],
        "continue_loss": log["Loss/continue_loss"] / cfg.algo.world_model.get("continue_scale_factor", 1),
        "kl": log["State/kl"],
        # Our V1 has the KL once for the prior and once for the posterior, which gives the same gradient.
        "world_model_loss": log["Loss/world_model_loss"] + log["Loss/state_loss"] * (case.version == 1),
        "actor_loss": log["Loss/policy_loss"],
        "critic_loss": log["Loss/value_loss"],
    }
    if case.version == 3:
        losses["replay_critic_loss"] = log["Loss/replay_value_loss"]
    # V1 and V2 also sample the prior at each row, and V1 does not imagine from a window's last row.
    noise = draws.as_ours(1 if case.version == 3 else 2, starts=(ROWS - (case.version == 1)) * SEQUENCES)
    return noise | {f"loss/{name}": loss for name, loss in losses.items()} | ours.gradients(gradients)
