"""Small envs whose right answers are known, each with a trait of users' own envs that can mislead an agent."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Counted(gym.Env):
    """An env that knows how many steps its episode has taken."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return self.begin(), {}

    def step(self, action: Any) -> Step:
        self.steps += 1
        return *self.advance(action), {}

    def begin(self) -> Any:
        """Draw a start, and give its observation."""
        return np.zeros(1, np.float32)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        """Give the observation, the reward, and whether the episode terminated or ran out of time."""
        raise NotImplementedError


class Tank(Counted):
    """Hold a leaking tank at 350 K. A proportional controller scores about -1, and a constant heater -64."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(0, 2000, (1,))

    def begin(self) -> Any:
        self.kelvin, self.leak = self.np_random.uniform([348, 1e-4], [352, 3e-4])
        return self._sensors()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.kelvin += action[0] / 2000 - 2500 * self.leak
        return self._sensors(), -abs(self.kelvin - 350), False, self.steps == 30

    def _sensors(self) -> Any:
        return np.array([self.kelvin, self.np_random.normal(101_325, 50), self.leak], np.float32)


class Bet(Counted):
    """An action above 0 takes a bet, and any other a sure 1. ``info["right"]`` says whether the choice was the better.

    :param usual: What the bet pays, but for one time in ten, when it pays ``rare``
    :param delay: Steps until that is paid, in episodes of one bet; 0 for a bet at each of 20 steps
    """

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, usual: float, rare: float, delay: int = 0) -> None:
        self.usual, self.rare, self.delay = usual, rare, delay

    def step(self, action: Any) -> Step:
        self.steps += 1
        if not self.delay or self.steps == 1:
            self.bets = action[0] > 0
        outcome = (self.rare if self.np_random.random() < 0.1 else self.usual) if self.bets else 1.0
        pays, info = self.steps > self.delay, {"right": self.bets == (0.9 * self.usual + 0.1 * self.rare > 1)}
        clock = np.array([self.steps / (self.delay + 1) if self.delay else 0], np.float32)
        return clock, outcome * pays, bool(self.delay and pays), self.steps == 20, info


class Stake(Counted):
    """Stake any share of a sure 1 on a bet that pays 5, but -100 one time in ten. Its two sensors mean nothing."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(0, 1, (1,))

    def begin(self) -> Any:
        return self.np_random.normal(size=2).astype(np.float32)

    def step(self, action: Any) -> Step:
        self.steps, share = self.steps + 1, float(action[0])
        outcome = -100 if self.np_random.random() < 0.1 else 5
        return self.begin(), 1 - share + share * outcome, False, self.steps == 10, {"right": share < 0.1}


class Queues(Counted):
    """Serve one of four queues, whose jobs come and go by chance. Serving by cost times rate is best."""

    observation_space, action_space = spaces.Box(0, 20, (4,), np.int64), spaces.Discrete(4)
    costs, rates = np.array([1, 2, 4, 1]), np.array([0.9, 0.8, 0.7, 0.6])

    def begin(self) -> Any:
        self.jobs = self.np_random.integers(0, 3, 4)
        return self.jobs.copy()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.jobs[action] -= (self.np_random.random() < self.rates[action]) & (self.jobs[action] > 0)
        self.jobs = np.minimum(self.jobs + (self.np_random.random(4) < 0.15), 20)
        return self.jobs.copy(), -float(self.costs @ self.jobs), False, self.steps == 100


class Trading(Counted):
    """Be short, out or long in a price whose change is mostly noise, with a signal that tells the rest."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(3)

    def begin(self) -> Any:
        self.price, self.signal, self.position = 100.0, self.np_random.normal(), 0
        return self._sensors()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        fee, self.position = 0.1 * abs(int(action) - 1 - self.position), int(action) - 1
        change = 0.3 * self.signal + self.np_random.normal()
        self.price, self.signal = self.price + change, 0.9 * self.signal + 0.44 * self.np_random.normal()
        return self._sensors(), self.position * change - fee, False, self.steps == 100

    def _sensors(self) -> np.ndarray:
        return np.array([self.price, self.signal, self.position], np.float32)


class Corridor(Counted):
    """A sign at the start tells which way to turn at the end. Remembering scores 1, and guessing 0.5.

    :param noise: The spread of a third sensor, which means nothing
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, length: int, noise: float = 0.0) -> None:
        self.length, self.noise = length, noise

    def begin(self) -> Any:
        self.side = int(self.np_random.integers(2))
        return self._sensors(2 * self.side - 1)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        turned = self.steps == self.length
        return self._sensors(0), float(turned and action == self.side), turned, False

    def _sensors(self, sign: int) -> Any:
        return np.array([sign, self.steps == self.length - 1, self.np_random.normal(0, self.noise)], np.float32)


class CoinToss(Counted):
    """Take a sure 0.8, or see a coin tossed and then call it for 1. Calling it blind is worth 0.7."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)
    HEADS = 0.3

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        if self.steps == 2:
            return np.zeros(1, np.float32), float(action == self.heads), True, False
        self.heads = self.np_random.random() < self.HEADS
        if action == 0:
            return np.zeros(1, np.float32), 0.8, True, False
        return np.array([2 * self.heads - 1], np.float32), 0.0, False, False


class Risk(Counted):
    """Pays 1 a step, and ends with a chance of 0.2 at each, for a mean return of 5."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        return np.zeros(1, np.float32), 1.0, self.np_random.random() < 0.2, False


class Shortcut(Counted):
    """A step pays 1, or 1.5 at a risk of 0.05 of ending the episode. Over 50 steps, care earns 50 and haste 28."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        return self.begin(), 1 + 0.5 * action, bool(action and self.np_random.random() < 0.05), self.steps == 50


class Investment(Counted):
    """Pay a changing price for each unit of an amount x, which earns 2x - x² three steps later.

    Undiscounted, the best amount is 1 - price / 2. ``info["excess"]`` is what the agent spent beyond that.
    """

    observation_space = spaces.Box(0, 2, (4,))
    action_space = spaces.Box(0, 1, (1,))

    def step(self, action: Any) -> Step:
        self.steps += 1
        amount, due, price = float(action[0]), self.held.pop(0), self.price
        self.held.append(amount)
        info = {"excess": amount - (1 - price / 2)}
        return self._sensors(), 2 * due - due**2 - price * amount, False, self.steps == 50, info

    def begin(self) -> Any:
        self.held = [0.0] * 3
        return self._sensors()

    def _sensors(self) -> Any:
        self.price = self.np_random.uniform(0.4, 1.6)
        return np.array([*self.held, self.price], np.float32)


class Battery(Counted):
    """Trade up to 50 of 300 kWh an hour for three days, at a noisy price with a daily cycle and a fee of 2.

    Selling the first charge earns about 12,000, and filling the battery at once -9,000.
    """

    observation_space = spaces.Box(0, 300, (3,))
    action_space = spaces.Box(-50, 50, (1,))

    def begin(self) -> Any:
        self.charge = self.np_random.uniform(0, 300)
        return self._sensors()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        bought = np.clip(action[0], -self.charge, 300 - self.charge)
        self.charge, cost = self.charge + bought, bought * self.price + 2 * abs(bought)
        return self._sensors(), -cost, False, self.steps == 72

    def _sensors(self) -> Any:
        self.price = self.np_random.normal(60 + 30 * np.sin(2 * np.pi * self.steps / 24), 4)
        return np.array([self.charge, self.price, self.steps % 24], np.float32)


class Drift(Counted):
    """Bring a mass to rest at 0, with a quadratic cost and no walls. A tuned controller scores -2, and a push -1e6."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-5, 5, (1,))

    def begin(self) -> Any:
        self.state = self.np_random.uniform(-1, 1, 2)
        return self.state.astype(np.float32)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.state += 0.1 * np.array([self.state[1], action[0]])
        cost = self.state**2 @ [1, 0.1] + 0.01 * action[0] ** 2
        return self.state.astype(np.float32), -cost, False, self.steps == 100


class Reach(Counted):
    """Fly a mass to a goal in three dimensions, which is new in each episode. Standing still scores -78."""

    observation_space = spaces.Box(-np.inf, np.inf, (9,))
    action_space = spaces.Box(-1, 1, (3,))

    def begin(self) -> Any:
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 3))
        self.speed = np.zeros(3)
        return self._sensors()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.speed = 0.8 * self.speed + 0.3 * action
        self.place = np.clip(self.place + 0.1 * self.speed, -2, 2)
        cost = np.linalg.norm(self.place - self.goal) + 0.02 * action @ action
        return self._sensors(), -cost, False, self.steps == 60

    def _sensors(self) -> Any:
        return np.concatenate([self.place, self.speed, self.goal], dtype=np.float32)


class Liquidation(Counted):
    """Sell a stock within 20 steps, at a price that falls with each step's amount. Selling evenly earns the most, 6."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Box(0, 0.3, (1,))

    def begin(self) -> Any:
        self.stock = 1.0
        return np.ones(2, np.float32)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        sold = min(float(action[0]), self.stock)
        self.stock -= sold
        return np.array([self.stock, 1 - self.steps / 20], np.float32), sold * (10 - 80 * sold), False, self.steps == 20


class Offers(Counted):
    """Take one of six new offers, each with a gain and a cost. The best earn about 19, and any fixed one 8."""

    observation_space, action_space = spaces.Box(0, 1, (6, 2)), spaces.Discrete(6)

    def begin(self) -> Any:
        self.offers = self.np_random.uniform(0.1, 1, (6, 2)).astype(np.float32)
        return self.offers

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        gain, cost = self.offers[action].tolist()
        return self.begin(), gain - cost / 2, False, self.steps == 30


class Ledge(Counted):
    """Earn 20 a step, less the distance to a goal, and do not fall. The best earn 1,998, and idlers 1,933."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def begin(self) -> Any:
        self.place, self.goal = self.np_random.uniform(-1, 1, 2)
        return np.array([self.place, self.goal], np.float32)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.place += 0.2 * float(action[0])
        seen = np.array([self.place, self.goal], np.float32)
        return seen, 20 - abs(self.place - self.goal), bool(abs(self.place) > 2), self.steps == 100


class NoisyRewards(gym.Wrapper):
    """Adds noise with a spread of 10 to each reward. ``info["reward"]`` is the env's own."""

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, self.np_random.normal(float(reward), 10), terminated, truncated, info | {"reward": reward}


class IdleSensors(gym.ObservationWrapper):
    """Adds sensors that show only noise. Like real ones, they make each state unique and easy to learn by heart."""

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        self.count = count
        self.observation_space = spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(env.observation_space) + count,))

    def observation(self, observation: Any) -> Any:
        return np.concatenate([observation, self.np_random.normal(size=self.count)], dtype=np.float32)


class OtherUnits(gym.Wrapper):
    """Gives each sensor a scale from 1e-6 to 1e6 and an offset of up to 1e9 times that, and scales and shifts rewards.

    ``info["reward"]`` is the env's own.
    """

    def __init__(self, env: gym.Env, seed: int, scale: float, shift: float = 0.0) -> None:
        super().__init__(env)
        rng, shape = np.random.default_rng(seed), env.observation_space.shape
        self.unit = 10 ** rng.uniform(-6, 6, shape)
        self.offset = self.unit * rng.choice([-1, 1], shape) * 10 ** rng.uniform(6, 9, shape)
        self.scale, self.shift = scale, shift
        self.observation_space = spaces.Box(-np.inf, np.inf, shape, np.float64)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return self.unit * observation + self.offset, info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        paid = self.scale * (float(reward) + self.shift)
        return self.unit * observation + self.offset, paid, terminated, truncated, info | {"reward": reward}
