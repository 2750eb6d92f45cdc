"""Launches the update rules' kernels on meta tensors, for compiling."""

import torch

from fastecb.kernels.network.adamw import adamw_step, new_counts
from fastecb.kernels.network.gradients import Scattered
from fastecb.kernels.network.learning_rates import LearningRates
from fastecb.kernels.network.sgd import nesterov_step


def launch_both(flat, copy, groups, grads=None):
    rates, grads = LearningRates(flat, groups), grads or flat
    nesterov_step(flat, grads, flat, copy, rates, momentum=0.9, weight_decay=5e-4)
    adamw_step(flat, grads, flat, flat, new_counts(flat), copy, rates, betas=(0.8, 0.999), weight_decay=0.05)


def launch_all():
    flat = torch.empty(2**24, device="meta")
    for groups in (0, 14):  # as in the paper, and a rate for each layer of a ViT
        launch_both(flat, flat.bfloat16(), [(group * 2**20, 0.75**group) for group in range(groups)])
    blocks = torch.empty((2**13, 4), dtype=torch.int64, device="meta")
    launch_both(
        flat, flat.bfloat16(), [], Scattered((flat.bfloat16(), flat, flat) * 54, blocks)
    )  # a ResNet-50


def launch_all_in_float64():
    launch_both(torch.empty(2**24, dtype=torch.float64, device="meta"), None, [(64, 10)])
