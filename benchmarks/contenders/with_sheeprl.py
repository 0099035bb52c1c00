"""SheepRL's own agents and ``train`` functions, on a fixed batch."""

from typing import Any

import gymnasium as gym
import hydra
import numpy as np
import torch
from lightning.fabric import Fabric
from omegaconf import OmegaConf
from sheeprl.algos.dreamer_v1 import dreamer_v1
from sheeprl.algos.dreamer_v3_5 import dreamer_v3_5
from sheeprl.utils.utils import dotdict
from workloads import ACTIONS, BATCH_SIZE, HORIZON, Contender, Setup

PRECISIONS = {"float32": "32-true", "bfloat16": "bf16-mixed"}
VERSIONS = {
    3: ["exp=dreamer_v3_5", "algo=dreamer_v3_5_1M"],
    1: ["exp=dreamer_v1", "algo.world_model.use_continues=True", "algo.world_model.recurrent_model.dense_units=200"],
}


def configure(setup: Setup) -> Any:
    """Compose SheepRL's configuration."""
    overrides = [
        *VERSIONS[setup.workload.version],
        *(f"algo.cnn_keys.{part}=[{'x' * setup.workload.pixels}]" for part in ("encoder", "decoder")),
        *(f"algo.mlp_keys.{part}=[{'x' * (not setup.workload.pixels)}]" for part in ("encoder", "decoder")),
        "env=dummy",
        "env.num_envs=1",
        "env.screen_size=64",
        f"algo.horizon={HORIZON}",
        f"algo.per_rank_batch_size={BATCH_SIZE}",
        f"algo.per_rank_sequence_length={setup.workload.batch_length}",
        f"algo.compile.enabled={setup.mode == 'compiled'}",
        f"algo.compile.mode={'reduce-overhead' if setup.device == 'cuda' else 'default'}",
        f"fabric.precision={PRECISIONS[setup.precision]}",
    ]
    with hydra.initialize_config_module("sheeprl.configs", version_base="1.3"):
        return dotdict(OmegaConf.to_container(hydra.compose("config", overrides), resolve=True))


def build(setup: Setup) -> Contender:
    """Wire the agent up as SheepRL's ``main`` functions do."""
    workload, shape, cfg = setup.workload, setup.workload.observation_shape, configure(setup)
    torch.set_float32_matmul_precision(cfg.float32_matmul_precision)
    torch.backends.cudnn.benchmark = cfg.torch_backends_cudnn_benchmark
    torch.distributions.Distribution.set_default_validate_args(cfg.distribution.validate_args)
    fabric = Fabric(accelerator=setup.device, devices=1, precision=cfg.fabric.precision)
    box = gym.spaces.Box(0, 255, shape, np.uint8) if workload.pixels else gym.spaces.Box(-1, 1, shape)
    algorithm = dreamer_v3_5 if workload.version == 3 else dreamer_v1
    *networks, player = algorithm.build_agent(fabric, (ACTIONS,), True, cfg, gym.spaces.Dict(x=box))
    parameters = [parameter for network in networks[:3] for parameter in network.parameters()]

    rows = (workload.batch_length + (workload.version == 3), BATCH_SIZE)
    data = {name: torch.zeros(*rows, 1) for name in ("is_first", "terminated", "truncated")}
    data |= {"actions": 2 * torch.rand(*rows, ACTIONS) - 1, "rewards": torch.rand(*rows, 1)}
    data["x"] = torch.randint(256, rows + shape, dtype=torch.uint8) if workload.pixels else torch.randn(rows + shape)
    if workload.version == 3:
        data |= {"deter": torch.zeros(*rows, 512), "stoch": torch.zeros(*rows, 32)}
    data = fabric.to_device(data)

    def optimizer(settings: Any, weights: Any) -> Any:
        return fabric.setup_optimizers(hydra.utils.instantiate(settings, params=weights, _convert_="all"))

    if workload.version == 3:
        laprop, moments = optimizer(cfg.algo.optimizer, parameters), dreamer_v3_5.Moments().to(fabric.device)

        def update() -> None:
            dreamer_v3_5.train(fabric, cfg, *networks, laprop, moments, dict(data), None, (ACTIONS,))
            dreamer_v3_5.update_target_critic(*networks[2:], cfg.algo.critic.tau)
    else:
        parts = zip((cfg.algo.world_model, cfg.algo.actor, cfg.algo.critic), networks, strict=True)
        adams = [optimizer(part.optimizer, network.parameters()) for part, network in parts]

        def update() -> None:
            dreamer_v1.train(fabric, *networks, *adams, dict(data), None, cfg)

    observation = {"x": box.sample()[None]}
    player.init_states()

    @torch.inference_mode()
    def act() -> np.ndarray:
        inputs = algorithm.prepare_obs(fabric, observation, cnn_keys=cfg.algo.cnn_keys.encoder, num_envs=1)
        return torch.cat(player.get_actions(inputs), -1).float().cpu().numpy()

    return Contender(parameters, update, act)
