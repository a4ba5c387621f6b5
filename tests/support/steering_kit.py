"""Random steering: all that a loop can do to a loader, in any order."""

from itertools import islice

from hypothesis import strategies as st


def actions(*settings, most, largest):
    """Lists of (action, number). `settings` name the further actions that `steer` is given."""
    names = ["take", "take", "take", *settings, "break", "peek", "epoch", "save", "load"]
    return st.lists(st.tuples(st.sampled_from(names), st.integers(1, largest)), max_size=most)


def steer(loader, actions, start, **settings):
    """After each action, yield the batches taken and those peeked at.

    `start(loader)` starts a loop. A setting is a function from the number to the value to set.
    """
    loop, saved = start(loader), loader.state_dict()
    for action, number in actions:
        taken, peeked = [], []
        if action == "take":
            taken = list(islice(loop, number))
            loop = loop if len(taken) == number else start(loader)
        elif action == "break":
            loop = start(loader)
        elif action == "peek":
            peeked = [loader.peek()]
        elif action == "epoch":
            loader.set_epoch(number % 3)
        elif action == "save":
            saved = loader.state_dict()
        elif action == "load":
            loader.load_state_dict(saved)
        else:
            setattr(loader, action, settings[action](number))
        yield taken, peeked
