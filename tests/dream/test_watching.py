import io

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image
from stable_baselines3 import A2C
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dreamer import DreamCallback, DreamerError
from sb3_dreamer.dream.pictures import Comparison
from sb3_dreamer.dream.replayed import Episode, latest_episodes
from sb3_dreamer.zoo.commands import record
from tests.dream.helpers import MIXED, Walk, exact, hold_output, plain, trained, untrained
from tests.helpers import rows, same, tiny, weights
from tests.tasks import AnySpaces, Echo, PixelCorridor, Reach
from tests.zoo.commands import CLOCK, TINY, refusal, run


def compare(model, episode, context, horizon=0, signals=None):
    return Comparison(model._imagination(True, 0), episode, context, horizon, signals)


def panels(comparison):
    """Cut the frames up into real, model, error and policy, each (steps, 12, 15, 3)."""
    return [part[:, 16:-2:9, 2:-2:9].astype(int) for part in np.split(np.stack(comparison.panels()), 4, 2)]


def test_the_open_loop_follows_the_real_actions_and_cannot_see_future_frames():
    model, rng = untrained(PixelCorridor()), np.random.default_rng(0)
    frames, actions = rng.integers(256, size=(8, 3, 12, 15), dtype=np.uint8), rng.integers(2, size=7)
    episode = Episode({None: frames}, actions, np.zeros(7), False)
    real, predicted, error, dreamed = panels(compare(model, episode, 3))
    assert np.array_equal(real, frames.transpose(0, 2, 3, 1))
    assert np.array_equal(predicted[3:], model.imagine(real[:3], actions[:2], actions[2:]).observations)
    assert np.array_equal(dreamed[3:], model.imagine(real[:3], actions[:2], horizon=5).observations)
    assert np.array_equal(error, abs(real - predicted))
    for first_blanked, changes in [(3, [False] * 8), (2, [False, False, True, True])]:
        blanked = frames * (np.arange(8) < first_blanked)[:, None, None, None]
        other = panels(compare(model, episode._replace(observations={None: blanked}), 3))[1]
        assert (other != predicted).any((1, 2, 3)).tolist()[: len(changes)] == changes


@pytest.mark.parametrize(("terminated", "imagined"), [(False, 2 + 1 + 0.5), (True, 2 + 1 + 0.5 + 0.25 + 0.125)])
def test_returns_are_summed_after_the_context(terminated, imagined):
    model = plain()
    hold_output(model.policy.world_model.reward_head, [2.0])
    hold_output(model.policy.world_model.continue_head, [0.0])
    episode = Episode({None: np.zeros((5, 4))}, np.zeros((4, 1)), np.array([100, 1, 2, 4]), terminated)
    expected = dict(real_return=7, predicted_return=6, imagined_return=imagined)
    assert compare(model, episode, 2, horizon=5).returns() == pytest.approx(expected)


def test_the_plots_curves_are_the_real_ones_and_the_predicted_ones():
    model = trained(Reach)
    (episode,) = latest_episodes(model.replay_buffer, 1, 4)
    positions = episode.observations[None][0] + np.append(0, episode.actions.cumsum())
    rewards, observations = (
        [line.get_ydata() for line in axis.lines] for axis in compare(model, episode, 2)._plot()[1]
    )
    for index, tolerance in enumerate([1e-5, 0.12]):
        assert observations[index] == pytest.approx(positions, abs=tolerance)
        assert rewards[index][1:] == pytest.approx(1 - abs(positions[1:]), abs=tolerance)


def plots_of(space, signals=None):
    model = untrained(AnySpaces(space, spaces.Discrete(2)))
    (episode,) = latest_episodes(model.replay_buffer, 1, 4)
    axes = compare(model, episode, 2, signals=signals)._plot()[1]
    return {axis.get_title(): axis.lines[0].get_ydata() for axis in axes}, episode.observations


def test_every_entry_of_a_dict_is_plotted_under_its_key():
    box = spaces.Box(-1, 1, (20,))
    plots, _ = plots_of(spaces.Dict(angles=box, height=spaces.Box(0, 1, (1,)), velocity=box))
    angles, velocities = ([f"{key}[{index}]" for index in range(5)] for key in ("angles", "velocity"))
    assert list(plots) == ["reward", *angles, "height", *velocities]


def test_signals_can_be_chosen_and_named():
    plots, real = plots_of(MIXED, {"speed[2]": "$\\pitch, in rad/s$", "dials": "knob"})
    assert list(plots) == ["reward", "$\\pitch, in rad/s$", "knob[0]", "knob[1]"]
    assert np.array_equal(plots["$\\pitch, in rad/s$"], real["speed"][:, 1, 0])
    assert np.array_equal(plots["knob[1]"], real["dials"][:, 1])
    assert list(plots_of(MIXED, ["mode", "count[1]"])[0]) == ["reward", "mode", "count[1]"]


@pytest.mark.parametrize(
    ("signals", "message"),
    [(["observaton[1]"], r"Did you mean 'observation\[1\]'"), ("a", "a list of names"), (["observation"], "holds 100")],
)
def test_a_bad_choice_of_signals_is_refused_before_training(signals, message):
    model = tiny(env=AnySpaces(spaces.Box(-1, 1, (101,)), spaces.Discrete(2)))
    with pytest.raises(DreamerError, match=message):
        model.learn(5, DreamCallback(signals=signals))
    assert model.num_timesteps == 0


@pytest.mark.parametrize(("believed", "terminated", "marks"), [(4, True, [[6], [4], [4]]), (9, False, [[], [], []])])
def test_real_and_predicted_endings_are_marked(believed, terminated, marks):
    episode = Episode({None: np.arange(7.0).repeat(2).reshape(7, 2)}, np.ones(6, int), np.zeros(6), terminated)
    for axis in compare(exact(Walk(believed)), episode, 2)._plot()[1]:
        assert [line.get_markevery() for line in axis.lines] == marks


def test_the_latest_whole_episodes_are_shown_first():
    episodes = latest_episodes(untrained(Echo(lengths=(5, 3)), steps=15).replay_buffer, 4, 4)
    found = [(each.observations[None][0, 1], len(each.actions), each.terminated) for each in episodes]
    assert found == [(2, 4, False), (1, 3, True), (0, 4, False), (3, 2, False)]


@pytest.mark.parametrize(
    ("task", "representation", "images"),
    [
        (PixelCorridor, "decoder", {"dream/video", "dream/plot"}),
        (PixelCorridor, "decoder_free", {"dream/plot"}),
        (Reach, "decoder", {"dream/plot"}),
    ],
)
def test_the_callback_logs_what_it_can_and_leaves_training_alone(task, representation, images, tmp_path):
    def train(callback, **changes):
        model = tiny(env=task(), representation=representation, **changes).learn(30, callback)
        return weights(model) | {"torch": torch.get_rng_state(), "numpy": torch.tensor(np.random.random())}

    assert same(train(DreamCallback(18, context=2, horizon=3), tensorboard_log=str(tmp_path)), train(None))
    log = EventAccumulator(str(tmp_path / "Dreamer_1")).Reload()
    assert set(log.Tags()["images"]) == images
    for tag in images:
        assert [event.step for event in log.Images(tag)] == [18, 30]
        image = Image.open(io.BytesIO(log.Images(tag)[-1].encoded_image_string))
        assert (image.n_frames > 1) == (tag == "dream/video")
    for name in ("real", "predicted", "imagined"):
        assert [event.step for event in log.Scalars(f"dream/{name}_return")] == [18, 30]


def test_the_callback_says_what_it_lacks(capsys):
    with pytest.warns(UserWarning, match="Set tensorboard_log"):
        tiny(verbose=1).learn(2, DreamCallback(1))
    assert "imagined_return" in capsys.readouterr().out
    with pytest.raises(DreamerError, match="A2C has no world model"):
        A2C("MlpPolicy", Reach(), device="cpu").learn(5, DreamCallback())
    with pytest.raises(DreamerError, match="context must be"):
        DreamCallback(context=0)


def train_run(flags, env=CLOCK):
    run(f"train {env} -n 12 --eval-freq -1 --video-freq -1 {flags}")


@pytest.mark.parametrize(("normalize", "is_scaled"), [("True", True), ("'dict(norm_reward=False)'", False)])
def test_record_draws_an_episode_in_the_envs_own_units(normalize, is_scaled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_run(f"--env-kwargs length:4 pay:1000 {TINY} normalize:{normalize}")
    drawn = []
    monkeypatch.setattr(record, "Comparison", lambda *given: drawn.append(given) or Comparison(*given))
    run("record --env Clock-v0 --dream")
    assert imageio_ffmpeg.count_frames_and_secs("logs/dreamer/Clock-v0_1/videos/Clock-v0-dream.mp4")[0] == 5
    ((imagination, episode, _),) = drawn
    assert episode.observations[None][:, 0] == pytest.approx([0, 1, 2, 3, 4], abs=1e-4)
    assert episode.rewards == pytest.approx(1000 * episode.actions[:, 0])
    (one_unit,) = imagination.units.reward_to_env(torch.ones(1), "none")
    assert one_unit > 100 if is_scaled else one_unit == 1


def test_record_shows_pixels_side_by_side(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_run(f"--env-kwargs pixels:True image_size:16 {TINY}")
    run("record --env Clock-v0 --dream -n 6 -o dream.gif")
    with Image.open("dream.gif") as gif:
        assert (gif.n_frames, gif.width) == (7, 4 * 132)
        gif.seek(6)
        assert gif.convert("L").getpixel((60, 60)) == pytest.approx(30, abs=4)  # the clock's brightness at step 6


@pytest.mark.parametrize(
    ("flags", "message"), [(f"{TINY} representation:decoder_free", "no decoder"), ("--algo redq", "redq, has none")]
)
def test_record_says_why_there_is_no_dream(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_run(flags)
    assert message in refusal(f"record {next(tmp_path.glob('logs/*/*'))} --dream")


def test_a_context_may_be_longer_than_the_horizon(monkeypatch):
    model, logged = untrained(Echo(lengths=(30,)), steps=30), {}
    monkeypatch.setattr(model.logger, "record", logged.__setitem__)
    callback = DreamCallback(context=10, horizon=1)
    callback.init_callback(model)
    callback._writers = []
    callback._log()
    assert logged["dream/real_return"] == pytest.approx(rows(model)["reward"][10])
