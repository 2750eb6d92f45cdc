"""Views through the CNN as one batch, so that batch norm sees them all."""

import torch

from fastecb.engine.methods.step import Networks, Pause, SetName


def hidden_of(networks: Networks, *views: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """For each view, what the head's first layer gives: the features that a method works on."""
    return networks.cnn_head.fc1(networks.cnn(*views)).split([len(view) for view in views])


def logits_of(networks: Networks, *views: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return networks.branches["cnn"](*views).split([len(view) for view in views])


def steps_done(networks: Networks) -> torch.Tensor:
    """As a float of the run's precision, which dividing an integer would not give."""
    return networks.number.to(networks.progress.dtype)


def hidden_over(pause: Pause, images: SetName) -> torch.Tensor:
    """`hidden_of` every image of a set."""
    return pause.over(images, lambda views: hidden_of(pause, views)[0])
