"""Dreamer, the agent that learns in its world model's imagination, as a Stable-Baselines3 algorithm."""

from sb3_dreamer.callbacks import ProfilerCallback, VideoCallback
from sb3_dreamer.dream.callback import DreamCallback
from sb3_dreamer.dream.env import DreamEnv, DreamVecEnv
from sb3_dreamer.dream.evaluation import evaluate_world_model
from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.envs.make import make_brax_vec_env, make_env
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.export import export_onnx
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer

__version__ = "0.1.0"
__all__ = [
    "DreamCallback",
    "DreamEnv",
    "DreamVecEnv",
    "Dreamer",
    "DreamerError",
    "DreamerPolicy",
    "ProfilerCallback",
    "SequenceReplayBuffer",
    "VideoCallback",
    "evaluate_world_model",
    "export_onnx",
    "make_brax_vec_env",
    "make_env",
]
