"""TorchRL's V1 modules and losses. Each comment marks where they are set to the authors' definition."""

import math

import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential
from tensordict.nn import TensorDictModule as Keyed
from tensordict.nn import TensorDictSequential as Chain
from tensordict.nn.utils import biased_softplus
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs.model_based import DreamerEnv

from benchmarks.agreement.cases import ACTIONS, RECURRENT, ROWS, SEQUENCES, VARIABLES, WIDTH, Case, Tensors
from benchmarks.agreement.translation import HORIZON, Draws, Translation

LATENT, FEATURES = ["state", "belief"], VARIABLES + RECURRENT
ACTION_SPEC = Bounded(-1, 1, (ACTIONS,))


def after(*names: str) -> list[tuple[str, str]]:
    """Name entries of a step's outcome."""
    return [("next", name) for name in names]


def make_networks(case: Case, ours: Translation) -> nn.ModuleDict:
    """Build TorchRL's networks with our weights."""
    sizes = dict(hidden_dim=WIDTH, rnn_hidden_dim=RECURRENT, state_dim=VARIABLES)
    prior = modules.RSSMPrior(ACTION_SPEC, action_dim=ACTIONS, **sizes)
    posterior = modules.RSSMPosterior(obs_embed_dim=len(ours.embedding), **sizes)
    # The standard deviation is softplus + 0.1, and not the larger of the two.
    for network in (prior.rnn_to_prior_projector, posterior.obs_rnn_to_post_projector):
        network[-1].scale_mapping = biased_softplus(math.log(2) + 0.1, min_val=0.1)
    decoder = modules.ObsDecoder(case.conv_depth, latent_dim=FEATURES)
    decoder.state_to_latent[1] = nn.Identity()  # the first layer has no activation
    actor = modules.DreamerActor(ACTIONS, num_cells=WIDTH, std_bias=5 + 1e-4)  # the 1e-4 comes on top of the 5
    actor(torch.zeros(1, VARIABLES), torch.zeros(1, RECURRENT))  # its first layer is lazy
    reward, critic = (modules.MLP(FEATURES, 1, depth, WIDTH, activation_class=nn.ELU) for depth in (2, 3))
    networks = {
        "encoder": (modules.ObsEncoder(case.conv_depth, in_channels=3), ours.layers("encoder")),
        "prior": (prior, ours.gru() + ours.layers("cell.input") + ours.layers("prior_net")),
        "posterior": (posterior, ours.posterior()),
        "decoder": (decoder, ours.layers("decoder", ours.features)),
        "reward": (reward, ours.layers("reward_head", ours.features)),
        "actor": (actor, ours.layers("actor", ours.features)),
        "critic": (critic, ours.layers("critic", ours.features)),
    }
    for network, weights in networks.values():
        ours.fill(network, weights)
    return nn.ModuleDict({name: network for name, (network, _) in networks.items()})


def make_losses(networks: nn.ModuleDict) -> tuple[nn.Module, nn.Module, nn.Module]:
    """Wire the networks into the losses of the model, the actor and the critic."""
    rollout = modules.RSSMRollout(
        Keyed(networks.prior, [*LATENT, "action"], [*after("prior_mean", "prior_std"), "_", *after("belief")]),
        Keyed(networks.posterior, after("belief", "embedding"), after("posterior_mean", "posterior_std", "state")),
    )
    transition = Chain(
        Keyed(networks.encoder, after("pixels"), after("embedding")),
        rollout,
        Keyed(networks.decoder, after(*LATENT), after("reco_pixels")),
    )
    world_model = modules.WorldModelWrapper(transition, Keyed(networks.reward, after(*LATENT), after("reward")))
    step = Keyed(networks.prior, [*LATENT, "action"], ["_", "_", *LATENT])
    env = DreamerEnv(
        modules.WorldModelWrapper(step, Keyed(networks.reward, LATENT, ["reward"])), (VARIABLES,), (RECURRENT,)
    )
    env.observation_spec = Composite(state=Unbounded(VARIABLES), belief=Unbounded(RECURRENT))
    env.state_spec, env.action_spec, env.reward_spec = env.observation_spec.clone(), ACTION_SPEC, Unbounded((1,))
    actor = ProbabilisticTensorDictSequential(
        # No gradient passes through the actor's input, and its mean is 5 tanh(m / 5).
        Keyed(lambda z, h: networks.actor(z.detach(), h.detach()), LATENT, ["loc", "scale"]),
        ProbabilisticTensorDictModule(
            ["loc", "scale"], ["action"], distribution_class=modules.TanhNormal, distribution_kwargs={"tanh_loc": True}
        ),
    )
    value = Keyed(networks.critic, LATENT, ["state_value"])
    actor_loss = objectives.DreamerActorLoss(actor, value, env, imagination_horizon=HORIZON)
    actor_loss.value_estimator.time_dim = 1  # left alone, the lambda-return runs along the last axis, of length 1
    return (
        # Squared errors are halved, and the free nats apply to the batch's mean.
        objectives.DreamerModelLoss(world_model, lambda_reco=0.5, lambda_reward=0.5, delayed_clamp=True),
        actor_loss,
        objectives.DreamerValueLoss(value),
    )


def update(case: Case, ours: Translation, rows: Tensors) -> Tensors:
    """Give the noise, losses and gradients of one update, under our names."""
    networks = make_networks(case, ours)
    model_loss, actor_loss, value_loss = make_losses(networks)
    contents = {
        "state": torch.zeros(ROWS, SEQUENCES, VARIABLES),
        "belief": torch.zeros(ROWS, SEQUENCES, RECURRENT),
        "action": rows["action"] * ~rows["is_first"].unsqueeze(-1),
        "next": {"pixels": rows["image"].movedim(-1, -3) / 255 - 0.5, "reward": rows["reward"].unsqueeze(-1)},
    }
    with Draws() as draws:
        model, filtered = model_loss(TensorDict(contents, (ROWS, SEQUENCES)).transpose(0, 1))
        actor, imagined = actor_loss(filtered["next"].select(*LATENT).transpose(0, 1).reshape(-1))
        critic, _ = value_loss(imagined)
    # It sums over the horizon with weights 1, gamma, ... Our "future" convention averages with gamma, gamma^2, ...
    weight = 0.99 / HORIZON
    losses = {"actor_loss": weight * actor["loss_actor"], "critic_loss": weight * 0.5 * critic["loss_value"]}
    sum([*model.values(), *losses.values()]).sum().backward()
    losses |= {
        "reconstruction_loss": 2 * model["loss_model_reco"],  # we log it without the half
        "reward_loss": model["loss_model_reward"],
        "kl_prior_loss": model["loss_model_kl"],
    }
    gradients = ours.gradients({parameter: parameter.grad for parameter in networks.parameters()})
    return draws.as_ours(2, ROWS * SEQUENCES) | {f"loss/{name}": loss for name, loss in losses.items()} | gradients
