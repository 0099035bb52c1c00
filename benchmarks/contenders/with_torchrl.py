"""TorchRL's modules and losses, on a fixed batch. Its wheel has no ready agent, so they are wired up here.

Mode "step" compiles the RSSM's step and acting. Mode "compiled" is its V3 trainer's whole-update compilation, with a
CUDA graph on a GPU. Its V1 has no continue head, so it does less work than the other contenders.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential
from tensordict.nn import TensorDictModule as Keyed
from tensordict.nn import TensorDictSequential as Chain
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs.model_based import DreamerEnv
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules.models import model_based
from torchrl.objectives import dreamer_v3
from torchrl.trainers.algorithms.dreamer_v3 import DreamerV3OptimizationStepper, DreamerV3Optimizer
from workloads import ACTIONS, BATCH_SIZE, HORIZON, Contender, Setup

LATENT = ["state", "belief"]
ACTION_SPEC = Bounded(-1, 1, (ACTIONS,))


def after(*names: str) -> list[tuple[str, str]]:
    """Name entries of the step's outcome."""
    return [("next", name) for name in names]


def imagination(prior: Keyed, reward: Any, stochastic: int, recurrent: int, device: str) -> DreamerEnv:
    """Make the env that TorchRL's actor losses roll out."""
    env = DreamerEnv(modules.WorldModelWrapper(prior, reward), (stochastic,), (recurrent,), device=device)
    env.observation_spec = Composite(state=Unbounded(stochastic), belief=Unbounded(recurrent), device=device)
    env.state_spec = env.observation_spec.clone()
    env.action_spec, env.reward_spec = ACTION_SPEC.to(device), Unbounded((1,), device=device)
    return env


def stochastic_actor(network: Any, distribution: type) -> Any:
    """Sample actions from a network's ``loc`` and ``scale``."""
    sampler = ProbabilisticTensorDictModule(["loc", "scale"], ["action"], distribution_class=distribution)
    return ProbabilisticTensorDictSequential(network, sampler)


def wire_v3(setup: Setup, batch: TensorDict) -> tuple[list[nn.Module], Callable[[], None], Any, Any]:
    """Give the networks, the update, and what acting needs."""
    pixels, features = setup.workload.pixels, 512 + 128
    bins = dreamer_v3._default_bins(255).to(setup.device)

    def mlp(inputs: int, outputs: int | None, depth: int, outscale: float = 1.0) -> nn.Module:
        return modules.DreamerV3MLP(inputs, outputs, depth, 64, outscale)

    def twohot(network: nn.Module, name: str) -> Any:
        decode = Keyed(lambda logits: dreamer_v3.two_hot_decode(logits, bins).unsqueeze(-1), [f"{name}_logits"], [name])
        return Chain(Keyed(network, LATENT, [f"{name}_logits"]), decode)

    shared = dict(hidden_dim=64, rnn_hidden_dim=512, num_categoricals=32, num_classes=4, unimix=0.01)
    prior = modules.RSSMPriorV3(ACTION_SPEC, action_dim=ACTIONS, recurrent_model="block_gru", **shared)
    posterior = modules.RSSMPosteriorV3(obs_embed_dim=256 if pixels else 64, use_rms_norm=True, **shared)
    encoder = model_based.DreamerV3ImageEncoder(depth=4) if pixels else mlp(24, None, 3)
    decoder = model_based.DreamerV3ImageDecoder(features, depth=4) if pixels else mlp(features, 24, 3)
    reward, goes_on, critic = mlp(features, 255, 1, 0), mlp(features, 1, 1), mlp(features, 255, 3, 0)
    actor_net = mlp(features, 2 * ACTIONS, 3, 0.01)
    networks = [encoder, prior, posterior, decoder, reward, goes_on, critic, actor_net]
    nn.ModuleList(networks).to(setup.device)

    rollout = modules.RSSMRolloutV3(
        Keyed(prior, [*LATENT, "action"], after("prior_logits", *LATENT)),
        Keyed(posterior, after("belief", "encoded_latents"), after("posterior_logits", "state")),
    )
    if setup.mode == "step":
        rollout.compile_rollout("step")
    world_model = Chain(
        Keyed(encoder, after("pixels"), after("encoded_latents")),
        rollout,
        Keyed(decoder, after(*LATENT), after("reco_pixels")),
        Keyed(reward, after(*LATENT), after("reward_logits")),
        Keyed(goes_on, after(*LATENT), after("continue_pred")),
    )
    split = Keyed(
        lambda x: (x[..., :ACTIONS].tanh(), 0.9 * (x[..., ACTIONS:] + 2).sigmoid() + 0.1), ["raw"], ["loc", "scale"]
    )
    actor = stochastic_actor(Chain(Keyed(actor_net, LATENT, ["raw"]), split), modules.IndependentNormal)
    value = twohot(critic, "state_value")
    step = Keyed(prior, [*LATENT, "action"], ["_", *LATENT])
    continuation = Chain(Keyed(goes_on, LATENT, ["logit"]), Keyed(torch.sigmoid, ["logit"], ["continuation"]))
    model_loss = objectives.DreamerV3ModelLoss(
        world_model, kl_mode="separate", unimix=0.01, lambda_continue=1, reco_symlog=not pixels, detach_output=False
    )
    env = imagination(step, twohot(reward, "reward"), 128, 512, setup.device)
    actor_loss = objectives.DreamerV3ActorLoss(
        actor, value, env, continuation_model=continuation, imagination_horizon=HORIZON, use_reinforce=True
    )
    value_loss = objectives.DreamerV3ValueLoss(value, "two_hot", actor_loss=actor_loss, slow_critic_regularization=1.0)
    loss = objectives.DreamerV3Loss(model_loss, actor_loss, value_loss).to(setup.device)
    slow_critic = objectives.SoftUpdate(value_loss, tau=0.02)
    optimizer = DreamerV3Optimizer([parameter for network in networks for parameter in network.parameters()])

    whole = setup.mode == "compiled"
    stepper = DreamerV3OptimizationStepper(
        loss,
        optimizer,
        slow_critic,
        compile_train_step=whole,
        cudagraph=whole and setup.device == "cuda",
        mixed_precision=setup.precision == "bfloat16",
    )

    def update() -> None:
        if not stepper._ready:
            stepper.warmup(batch)
        stepper.step(None, batch.copy())

    observe = Keyed(lambda belief, x: posterior(belief, encoder(x))[1], ["belief", "pixels"], ["state"])
    return networks, update, Chain(step, observe), actor


def wire_v1(setup: Setup, batch: TensorDict) -> tuple[list[nn.Module], Callable[[], None], Any, Any]:
    """Give the networks, the update, and what acting needs."""
    pixels = setup.workload.pixels

    def mlp(inputs: int, outputs: int, depth: int, **options: Any) -> nn.Module:
        return modules.MLP(inputs, outputs, depth, 400, activation_class=nn.ELU, **options)

    prior = modules.RSSMPrior(ACTION_SPEC, action_dim=ACTIONS)
    posterior = modules.RSSMPosterior(rnn_hidden_dim=200, obs_embed_dim=1024 if pixels else 400)
    encoder = modules.ObsEncoder(in_channels=3) if pixels else mlp(24, 400, 3, activate_last_layer=True)
    decoder = modules.ObsDecoder(latent_dim=230) if pixels else mlp(230, 24, 4)
    reward, critic, actor_net = mlp(230, 1, 2), mlp(230, 1, 3), modules.DreamerActor(ACTIONS, num_cells=400)
    actor_net(torch.zeros(1, 30), torch.zeros(1, 200))  # its first layer is lazy
    groups = [nn.ModuleList([encoder, prior, posterior, decoder, reward]), actor_net, critic]
    optimizers = [torch.optim.Adam(group.to(setup.device).parameters(), 1e-4, fused=True) for group in groups]

    rollout = modules.RSSMRollout(
        Keyed(prior, [*LATENT, "action"], [*after("prior_mean", "prior_std"), "_", *after("belief")]),
        Keyed(posterior, after("belief", "encoded_latents"), after("posterior_mean", "posterior_std", "state")),
        compile_step=setup.mode != "eager",
    )
    transition = Chain(
        Keyed(encoder, after("pixels"), after("encoded_latents")),
        rollout,
        Keyed(decoder, after(*LATENT), after("reco_pixels")),
    )
    world_model = modules.WorldModelWrapper(transition, Keyed(reward, after(*LATENT), after("reward")))
    actor = stochastic_actor(Keyed(actor_net, LATENT, ["loc", "scale"]), modules.TanhNormal)
    value, step = Keyed(critic, LATENT, ["state_value"]), Keyed(prior, [*LATENT, "action"], ["_", "_", *LATENT])
    env = imagination(step, Keyed(reward, LATENT, ["reward"]), 30, 200, setup.device)
    model_loss = objectives.DreamerModelLoss(world_model, delayed_clamp=True)
    actor_loss = objectives.DreamerActorLoss(actor, value, env, imagination_horizon=HORIZON).to(setup.device)
    value_loss = objectives.DreamerValueLoss(value)

    def minimize(loss: Any, inputs: TensorDict, index: int) -> TensorDict:
        optimizers[index].zero_grad()
        with torch.autocast(setup.device, torch.bfloat16, enabled=setup.precision == "bfloat16"):
            losses, outputs = loss(inputs)
        sum(losses.values()).sum().backward()
        nn.utils.clip_grad_norm_(groups[index].parameters(), 100)
        optimizers[index].step()
        return outputs

    def update() -> None:
        inputs = batch.copy()
        if pixels:
            inputs["next", "pixels"] = batch["next", "pixels"] / 255 - 0.5
        states = minimize(model_loss, inputs, 0)["next"].select(*LATENT).reshape(-1)
        minimize(value_loss, minimize(actor_loss, states, 1), 2)

    observe = Keyed(lambda belief, x: posterior(belief, encoder(x))[2], ["belief", "pixels"], ["state"])
    return groups, update, Chain(step, observe), actor


def build(setup: Setup) -> Contender:
    """Make the batch and the agent."""
    workload, shape = setup.workload, setup.workload.observation_shape
    torch.set_float32_matmul_precision("high")
    rows = BATCH_SIZE, workload.batch_length
    stochastic, recurrent = (128, 512) if workload.version == 3 else (30, 200)
    never = torch.zeros(*rows, 1, dtype=torch.bool)
    seen = torch.randint(256, rows + shape, dtype=torch.uint8) if workload.pixels else torch.randn(rows + shape)
    contents = {
        "state": torch.zeros(*rows, stochastic),
        "belief": torch.zeros(*rows, recurrent),
        "action": 2 * torch.rand(*rows, ACTIONS) - 1,
        "is_init": never,
        "next": {"pixels": seen, "reward": torch.rand(*rows, 1), "done": never, "terminated": never},
    }
    batch = TensorDict(contents, rows).to(setup.device)
    networks, update, observe, actor = (wire_v3 if workload.version == 3 else wire_v1)(setup, batch)
    memory, observation = batch[:1, 0].select(*LATENT, "action").clone(), np.zeros((1, *shape), np.float32)

    policy = Chain(observe, actor) if setup.mode == "eager" else torch.compile(Chain(observe, actor))

    @torch.no_grad()
    def act() -> np.ndarray:
        memory["pixels"] = torch.from_numpy(observation).to(setup.device)
        with set_exploration_type(ExplorationType.RANDOM):
            return policy(memory)["action"].cpu().numpy()

    return Contender([parameter for network in networks for parameter in network.parameters()], update, act)
